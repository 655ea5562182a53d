"""Bad input gets the CPU's exception, and loses nothing else."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, on

EagerMode = torch.tpu.EagerMode

REFUSED_AT_THE_OP = {
    "shapes that do not broadcast": lambda x: x + x.t(),
    "product of wrong shapes": lambda x: x @ x,
    "product of two dtypes": lambda x: x @ x.t().double(),
    "linear of two dtypes": lambda x: F.linear(x, x.half(), x[0, :2]),
    "dimension out of range": lambda x: x.sum(2),
    "softmax of integers": lambda x: x.long().softmax(0),
    "bits of floats": lambda x: x & x,
    "subtracting booleans": lambda x: x.bool() - x.bool(),
    "float into integer in place": lambda x: x.long().mul_(0.5),
    "growing in place": lambda x: x[0].add_(x),
    "writing to an expanded tensor": lambda x: x[:1].expand(2, 3).add_(1),
    "partly overlapping operands": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "number too large": lambda x: x.to(torch.int8).fill_(300),
    "number too large for half": lambda x: x.half().masked_fill(x > 0, -1e9),
    "maximum of nothing": lambda x: x[:0].max(),
    "cat of wrong shapes": lambda x: torch.cat([x, x.t()]),
    "float indices": lambda x: x[x],
    "float ids": lambda x: F.embedding(x, x),
    "mask of wrong shape": lambda x: x[(x > 0).t()],
    "wrong channels": lambda x: F.conv2d(x[None, None], x.expand(1, 2, 2, 3)),
    "convolution of two dtypes": lambda x: F.conv2d(x[None, None], x[None, None].double()),
    "wrong normalized shape": lambda x: F.layer_norm(x, (2,)),
    "wrong number of targets": lambda x: F.cross_entropy(x, x[0].long()),
    "attention of wrong widths": lambda x: F.scaled_dot_product_attention(
        x[None, None], x.t()[None, None], x[None, None]
    ),
    "k too large": lambda x: x.topk(4),
    "empty range": lambda x: x.long().random_(3, 3),
    "negative deviation": lambda x: x.normal_(0, -1),
    "copy of wrong shape": lambda x: x.copy_(x.t().clone()),
    "out= that is an input": lambda x: torch.gather(x, 0, torch.zeros_like(x).long(), out=x),
    "step of zero": lambda x: torch.arange(0, 3, 0, device=x.device),
}


@pytest.mark.parametrize("call", REFUSED_AT_THE_OP.values(), ids=REFUSED_AT_THE_OP)
def test_shapes_and_dtypes_are_refused_at_the_op(call):
    x = torch.randn(2, 3)
    pending = x.to("tpu") * 1
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        call(x)
    for _ in range(2):
        with pytest.raises(expected.type):
            call(pending)
    assert_close(pending, x)


def test_a_number_is_checked_on_every_call():
    x = torch.zeros(2, dtype=torch.int8, device="tpu").fill_(100)
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(300)
    assert x.tolist() == [100, 100]


OUT_OF_RANGE = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.clone().index_put_((i,), x[0]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "take": lambda x, i: x.take(i),
    "nll_loss": lambda x, i: F.cross_entropy(x[:2], i),
}


@pytest.mark.parametrize("bad", [17, -17, 2**32])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_by_the_next_synchronization(name, bad, mode):
    call, arguments = OUT_OF_RANGE[name], (torch.randn(4, 3), torch.tensor([1, bad]))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        call(*arguments)
    x, index = on("tpu", arguments)
    independent = x * 2

    with pytest.raises(expected.type, match=rf"^{name}\(\): expected indices in .*, got {bad}\n") as raised:
        call(x, index)  # The result is dropped, and the check must still run.
        assert mode is not EagerMode.DEBUG
        torch.tpu.synchronize()
    assert f"issued at {__file__}:{inspect.getsourcelines(call)[1]}" in str(raised.value)
    assert ("depend on this op are invalid" in str(raised.value)) == (mode is not EagerMode.DEBUG)
    assert_close((x, independent), (arguments[0], arguments[0] * 2))


def test_unpooling_refuses_an_index_in_the_next_plane():
    with pytest.raises(RuntimeError, match="got 4"):
        F.max_unpool2d(*on("tpu", (torch.ones(2, 1, 1), torch.tensor([[[4]], [[0]]]))), 2).cpu()


@pytest.mark.two_devices
def test_an_invalid_tensor_does_not_slip_to_another_device():
    x = torch.zeros(3, device="tpu:0")
    with pytest.raises(IndexError, match="got 3"):
        x[torch.tensor([3])].to("tpu:1").cpu()


def test_in_debug_mode_a_failed_write_changes_nothing():
    x = torch.zeros(3, device="tpu")
    with torch.tpu.set_eager_mode(EagerMode.DEBUG), pytest.raises(IndexError):
        x[torch.tensor([0, 3])] = 1
    assert x.tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:an op failed")
def test_several_failures_are_reported_in_order_however_late():
    x = torch.zeros(3, device="tpu")
    with torch.tpu.set_eager_mode(EagerMode.STRICT):
        for index in (0, 5, 1, 6, *[2] * 50):
            x[torch.tensor([index])]
    with pytest.raises(IndexError, match=r"(?s)got 5.*got 6"):
        torch.tpu.synchronize()


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_a_constant_zero_raises(divide):
    zero = torch.zeros((), dtype=torch.long, device="tpu")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(zero, zero).item()


def test_a_mask_must_select_as_many_elements_as_there_are_values():
    x = torch.arange(5.0).to("tpu")
    with pytest.raises(RuntimeError, match=r"selects 2 elements.*got 3"):
        x[x > 1] = torch.ones(2, device="tpu")
        x.cpu()


def test_a_tensor_too_large_is_refused_at_once():
    with pytest.raises(torch.OutOfMemoryError, match="tried to allocate"):
        torch.ones(2**45, device="tpu")


@pytest.mark.filterwarnings("ignore:an op failed")
def test_a_program_too_large_loses_only_what_depends_on_the_op_at_fault():
    updated = torch.ones(3).to("tpu").add_(1)
    # The attention weights take terabytes, though no tensor does. So few queries are not split into blocks.
    queries, keys = torch.randn(1, 1024, 500, 1).to("tpu"), torch.randn(1, 1, 2**20, 1).to("tpu")
    dependent = F.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True)[0, 0, :3, 0] + updated
    later = updated * 2
    assert (later.tolist(), updated.tolist()) == ([4] * 3, [2] * 3)
    for read in (torch.tpu.synchronize, dependent.cpu, (dependent + 1).cpu):
        with pytest.raises(torch.OutOfMemoryError, match=r"attention\(\) issued at .*test_errors.py:\d+ does not fit"):
            read()


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], device="tpu") + 1,
        lambda: torch.quantize_per_tensor(torch.eye(2, device="tpu"), 0.1, 0, torch.qint8),
        lambda: torch.eye(2, device="tpu").chalf(),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_layouts_and_dtypes_are_refused_with_a_way_out(call):
    with pytest.raises((NotImplementedError, TypeError), match=r"keep .* on the CPU"):
        call()
    torch.tpu.reset_stats()
