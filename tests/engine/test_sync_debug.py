"""`set_sync_debug_mode` warns of, or forbids, each op that waits for the device."""

import contextlib

import pytest
import torch

from torchtpu._runtime.sync_debug import get_sync_debug_mode, set_sync_debug_mode

WAITS = {
    "item": lambda x: x.sum().item(),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "branch": lambda x: bool(x[0, 0] > 0),
    "printing": lambda x: repr(x),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "fallback": lambda x: torch.linalg.eigvals(x),
    "stream": lambda x: torch.tpu.current_stream().synchronize(),
}


@contextlib.contextmanager
def debug_mode(mode):
    set_sync_debug_mode(mode)
    try:
        yield
    finally:
        set_sync_debug_mode(0)


@pytest.mark.parametrize(("name", "number"), [("default", 0), ("warn", 1), ("error", 2)])
def test_a_mode_has_a_name_and_a_number(name, number):
    for mode in (name, number):
        with debug_mode(mode):
            assert get_sync_debug_mode() == number


@pytest.mark.parametrize("mode", ["loud", 3, -1, 1.0, None])
def test_another_mode_is_refused(mode):
    with debug_mode("warn"):
        with pytest.raises(RuntimeError, match="expected a debug_mode"):
            set_sync_debug_mode(mode)
        assert get_sync_debug_mode() == 1


@pytest.mark.filterwarnings("ignore:.*on the CPU")
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_warns_at_its_line_or_raises(name):
    wait, x = WAITS[name], torch.eye(2).to("tpu") * 2
    with debug_mode("error"), pytest.raises(RuntimeError, match="called a synchronizing tpu operation"):
        wait(x)
    with debug_mode("warn"), pytest.warns(UserWarning, match="called a synchronizing tpu operation") as warned:
        wait(x)
    assert all(
        str(one.message).endswith(f"{__file__}:{wait.__code__.co_firstlineno}")
        for one in warned
        if "synchronizing" in str(one.message)
    )
    assert x.tolist() == [[2, 0], [0, 2]]
    assert bool(torch.tpu.stats()["fallbacks"]) == (name == "fallback")
    torch.tpu.reset_stats()


def test_a_training_step_and_an_explicit_wait_are_allowed():
    model = torch.nn.Linear(4, 4).to("tpu")
    optimizer, before = torch.optim.AdamW(model.parameters()), model.bias.cpu()
    with debug_mode("error"):
        model(torch.ones(2, 4).to("tpu")).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        torch.tpu.current_stream().record_event().synchronize()
        torch.tpu.synchronize()
    assert (model.bias.cpu() < before).all()
