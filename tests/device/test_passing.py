"""Tensors pass through torch.multiprocessing and DLPack as copies, and the user is told where that matters."""

import sys
import textwrap
import threading
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import assert_close, line_of, run_command
from torch.utils.dlpack import to_dlpack

from torchtpu import _C

# ---- Processes ----


def sent(x):
    return ForkingPickler.loads(ForkingPickler.dumps(x))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.t()[1:, ::2],
        lambda x: x[:0].clone(),
        lambda x: x.bfloat16(),
        lambda x: x > 3,
        lambda x: (x * 1j).conj(),
        lambda x: x.requires_grad_(),
        torch.nn.Parameter,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
    ],
)
def test_a_tensor_arrives_as_it_was(change):
    x = torch.arange(12.0).view(3, 4)
    received, expected = sent(change(x.to("tpu"))), change(x)
    assert received.is_tpu and (type(received), received.requires_grad) == (type(expected), expected.requires_grad)
    assert_close(received.cpu(), expected)


def test_views_in_one_message_stay_views_and_a_write_is_warned_of():
    x = torch.zeros(2, 3, device="tpu")
    whole, row = sent((x, x[1]))
    with pytest.warns(UserWarning, match="will not see the write") as caught:
        row.add_(1)  # the write
    assert line_of("the write", __file__) in str(caught[0].message)
    assert (whole.sum().item(), x.sum().item()) == (3, 0)


def test_the_senders_write_is_warned_of_but_not_a_clones():
    model = torch.nn.Linear(2, 2, device="tpu")
    with warnings.catch_warnings(action="error"):
        sent(model).weight.detach().clone().add_(1).cpu()
    model(torch.ones(2, device="tpu")).sum().backward()
    with pytest.warns(UserWarning, match="will not see the write"):
        torch.optim.Adam(model.parameters()).step()


def test_share_memory_warns_at_the_users_line():
    model = torch.nn.Linear(2, 2, device="tpu")
    assert not model.weight.is_shared()
    with pytest.warns(UserWarning, match="another process gets a copy") as caught:
        model.share_memory()  # shared
    assert f"{caught[0].filename}:{caught[0].lineno}" == line_of("shared", __file__)
    assert model.weight[0].is_shared() and sent(model).bias.is_shared()


def test_a_tensor_with_a_history_is_refused():
    with pytest.raises(RuntimeError, match="non-leaf"):
        sent(torch.ones(2, device="tpu", requires_grad=True) * 2)


def test_an_invalid_tensor_raises_in_the_sender_or_else_in_the_receiver():
    bad = torch.ones(2, device="tpu")[torch.tensor([5], device="tpu")]
    with pytest.raises(IndexError):
        sent(bad)
    queue = torch.multiprocessing.get_context("spawn").Queue()
    queue.put(bad)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"could not be sent .* got 5"):
        queue.get(timeout=60).sum()
    queue.close()
    queue.join_thread()
    assert "QueueFeederThread" not in [thread.name for thread in threading.enumerate()]


def test_a_tensor_from_chips_does_not_open_them(monkeypatch):
    monkeypatch.setattr(_C, "platform_name", lambda: "tpu")
    message = ForkingPickler.dumps(torch.nn.Linear(2, 2, device="tpu"))
    assert ForkingPickler.loads(message).weight.is_tpu
    monkeypatch.setattr(torch.tpu, "is_initialized", lambda: False)
    with pytest.warns(UserWarning, match="one process at a time"):
        model = ForkingPickler.loads(message)
    for use in (lambda: model(torch.ones(2)), lambda: model.bias.shape, lambda: sent(model.bias).cpu()):
        with pytest.raises(RuntimeError, match="one process at a time"):
            use()


def run_file(tmp_path, script):
    (path := tmp_path / "main.py").write_text(textwrap.dedent(script))
    return path, run_command([sys.executable, str(path)])


def test_a_forked_pool_raises_and_does_not_hang(tmp_path):
    script = """
        import pytest, torch
        x = torch.ones(2, device="tpu")
        with torch.multiprocessing.get_context("fork").Pool(1) as pool:
            with pytest.raises(RuntimeError, match="use the 'spawn' start method"):
                pool.map_async(torch.sum, [x]).get(120)
            assert pool.map(torch.sum, [x.cpu()]) == [2]
    """
    run_file(tmp_path, script)


@pytest.mark.long
def test_spawned_processes(tmp_path):
    script = """
        import torch, torch.multiprocessing as mp

        def train(rank, model, queue, pipe):
            model(queue.get()).sum().backward()
            torch.optim.SGD(model.parameters(), 1.0).step()  # the step
            pipe.send(model.weight)

        if __name__ == "__main__":
            context, x = mp.get_context("spawn"), torch.arange(6.0, device="tpu").view(3, 2)
            model, queue, (ours, theirs) = torch.nn.Linear(2, 1, device="tpu"), context.Queue(), context.Pipe()
            queue.put(x)
            mp.spawn(train, (model, queue, theirs))
            torch.testing.assert_close(ours.recv(), model.weight - x.sum(0))
            with context.Pool(1) as pool:
                torch.testing.assert_close(pool.map(torch.neg, [x, x[1]]), [-x, -x[1]])
            data = torch.utils.data.TensorDataset(x)
            loader = torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context=context)
            torch.testing.assert_close(torch.cat([batch.mul_(2) for batch, in loader]), x * 2)
    """
    path, done = run_file(tmp_path, script)
    assert done.stderr.count("will not see the write") == 1 and line_of("the step", path) in done.stderr


# ---- DLPack ----


def test_numpy_gets_a_copy_that_it_may_write_only_if_it_asked_for_one():
    x = torch.arange(6.0, device="tpu").view(2, 3).t()[1:]
    for options in ({}, {"device": "cpu"}, {"copy": True}):
        array = np.from_dlpack(x, **options)
        assert (array.tolist(), array.flags.writeable) == (x.tolist(), "copy" in options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_jax_and_back(dtype):
    jnp = pytest.importorskip("jax.numpy")
    x = torch.arange(6, device="tpu", dtype=dtype).view(2, 3)
    torch.testing.assert_close(torch.from_dlpack(jnp.from_dlpack(x), device="tpu"), x)


def test_pytorch_itself_gets_the_tensor():
    x = torch.zeros(2, 3, device="tpu")
    aliases = [torch.from_dlpack(x[1]), torch.from_dlpack(x[1], device="tpu", copy=False), torch.asarray(x[1])]
    copies = [torch.from_dlpack(x[1], copy=True), torch.from_dlpack(x[1], device="cpu")]
    for tensor in [*aliases, torch.from_dlpack(to_dlpack(x[1])), *copies]:
        tensor += 1
    assert x.tolist() == [[0] * 3, [4] * 3] and [x.device.type for x in copies] == ["tpu", "cpu"]


def test_an_array_comes_to_the_device():
    array = np.arange(3.0)
    for x in (torch.from_dlpack(array, device="tpu"), torch.asarray(array, device="tpu")):
        assert x.is_tpu and x.tolist() == array.tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.from_dlpack(x, copy=False),
        lambda x: x.__dlpack__(copy=False),
        lambda x: x.__dlpack__(dl_device=(12, 0)),
        lambda x: torch.from_dlpack(x, device="cpu", copy=False),
        lambda x: torch.from_dlpack(x.cpu().numpy(), device="tpu", copy=False),
        lambda x: np.from_dlpack(x.requires_grad_()),
        lambda x: torch.from_dlpack(x.requires_grad_()),
    ],
)
def test_what_cannot_be_passed_is_a_buffer_error(call):
    with pytest.raises(BufferError):
        call(torch.ones(2, device="tpu"))


def test_a_bare_capsule_is_never_taken_for_the_hosts_memory():
    class Producer:
        def __dlpack__(self, **_options):
            return to_dlpack(torch.ones(2, device="tpu"))

    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(Producer())
