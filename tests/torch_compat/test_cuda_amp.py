"""Mixed precision for CUDA does nothing to tpu tensors, and says so once."""

import contextlib
import inspect
import linecache
import warnings

import pytest
import torch
from helpers import run_python
from patching import parameters_of, restoring
from torch.utils.checkpoint import checkpoint

from torchtpu._torch_compat import cuda_amp

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without CUDA")


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setattr(cuda_amp, "_said", set())
    return torch.ones(2, 2, device="tpu", requires_grad=True)


@contextlib.contextmanager
def warning_at(*sources, saying=""):
    """The block gives one warning of ours for each of `sources`, which is a part of the line that it names."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    ours = [w for w in seen if "torchtpu run" in str(w.message)]
    for warning, source in zip(ours, sources, strict=True):
        assert warning.filename == __file__ and source in linecache.getline(__file__, warning.lineno)
        assert '("tpu"' in str(warning.message) and saying in str(warning.message)


def region(x):
    with torch.autocast("cuda", torch.bfloat16):
        return x @ x


def old_region(x):
    with torch.cuda.amp.autocast():
        return x @ x


def guarded(x):
    with torch.autocast(device_type="cuda", enabled=False):
        return x @ x


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [region, old_region])
def test_a_region_warns_once(x, function, compiled):
    with warning_at(".autocast(", saying="has no effect"):
        function = torch.compile(function, fullgraph=True) if compiled else function
        assert [function(x).dtype for _ in range(2)] == [torch.float32] * 2


def test_a_decorator_warns_when_it_is_entered(x):
    with warning_at():

        class Model(torch.nn.Module):
            @torch.autocast("cuda")
            def forward(self, x):
                return x @ x

    with warning_at("@torch.autocast"):
        Model()(x)
    assert torch.compile(Model(), fullgraph=True)(x).dtype == torch.float32


@pytest.mark.parametrize("compiled", [False, True])
def test_a_guard_warns_only_within_autocast_for_the_device(x, compiled):
    function = torch.compile(guarded, fullgraph=True) if compiled else guarded
    with warning_at():
        function(x)
    with warning_at("enabled=False", saying="does not turn off"), torch.autocast("tpu", torch.bfloat16):
        assert [function(x).dtype for _ in range(2)] == [torch.bfloat16] * 2


def test_a_region_within_one_for_the_device_loses_nothing(x):
    with warning_at(), torch.autocast("tpu", torch.bfloat16):
        assert region(x).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
def test_pytorchs_own_restoring_of_states_is_not_warned_of(x, reentrant, monkeypatch):
    monkeypatch.setattr(torch.utils.checkpoint.DefaultDeviceType, "_default_device_type", "cuda")
    with warning_at(), torch.autocast("tpu", torch.bfloat16):
        for operand in (x, torch.ones(2, 2, requires_grad=True)):
            checkpoint(torch.sin, operand, use_reentrant=reentrant).sum().backward()
        torch.compile(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant))(x).sum().backward()


def test_a_region_that_is_made_one_for_the_device_is_not_warned_of(x):
    initialize = torch.autocast.__init__
    with restoring(torch.autocast, "__init__"), warning_at():
        torch.autocast.__init__ = lambda self, _device, *rest: initialize(self, "tpu", *rest)
        assert region(x).dtype == torch.bfloat16


@pytest.mark.parametrize("make", [torch.amp.GradScaler, torch.cuda.amp.GradScaler])
def test_a_scaler_warns_once_if_it_was_wanted_and_gets_a_tpu_tensor(x, make):
    with warning_at():
        make(enabled=False).scale(x)
        make().scale(torch.ones(1))
        assert torch.amp.GradScaler("tpu", 4.0).scale(x).sum().item() == 16
    with warning_at("scaler.scale([x])", saying="GradScaler"):
        scaler = make()
        assert scaler.scale([x])[0] is x
        assert scaler.scale(x) is x


def test_pytorchs_own_warnings_still_name_the_caller():
    with pytest.warns(UserWarning, match="Disabling") as seen:
        torch.autocast("cuda"), torch.autocast("cpu", torch.float64), torch.amp.GradScaler()
    assert [warning.filename for warning in seen] == [__file__] * 3


def test_the_patches_fit_and_leave_torch_cuda_alone():
    assert parameters_of(torch.autocast.__init__) == ["self", "device_type", "dtype", "enabled", "cache_enabled"]
    assert parameters_of(torch.amp.GradScaler).index("enabled") == 5
    owners = (torch.cuda, torch.cuda.amp, torch.cuda.amp.autocast, torch.cuda.amp.GradScaler)
    before = [dict(vars(owner)) for owner in owners]
    with (
        restoring(torch.autocast, "__init__", "__enter__", "__exit__"),
        restoring(torch.amp.GradScaler, "__init__", "scale"),
    ):
        cuda_amp.patch_autocast(lambda: True)
        cuda_amp.patch_grad_scaler()
        assert [dict(vars(owner)) for owner in owners] == before
    assert inspect.isfunction(torch.autocast.__enter__)


def test_torchscript_still_compiles_autocast():
    def function(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.mm(x, x)

    assert torch.jit.script(function)(torch.ones(2, 2)).dtype == torch.bfloat16


def test_only_a_program_that_uses_the_device_is_warned_even_if_it_begins_in_the_region():
    script = """
        import sys, torch
        for device in ("cpu", "tpu"):
            with torch.autocast("cuda"):
                torch.ones(1, device=device)
            print("after", device, file=sys.stderr)
    """
    before, after = run_python(script).stderr.split("after cpu")
    assert "torchtpu run" not in before and '<string>:4: UserWarning: autocast("cuda") has no effect' in after
