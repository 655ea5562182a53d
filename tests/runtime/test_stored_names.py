"""Pickles and settings that name our modules keep working when those modules move. The samples are from 0.1.0."""

import importlib.metadata
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from helpers import run_python

from torchtpu._targets import aot

CHECKPOINT = Path(__file__).with_name("checkpoint_0.1.0.pt")
HOST_READ = (
    b"ccopy_reg\n_reconstructor\np0\n(ctorchtpu._inspection.explain\nEvent\np1\nc__builtin__\nobject\np2\nNtp3\nRp4\n"
    b"(dp5\nVkind\np6\nVread\np7\nsVreason\np8\nVfloat32[2]\np9\nsVline\np10\nVtrain.py:8\np11\nsVseconds\np12\nF0.0\nsb."
)
PUBLIC_NAMES = {
    "torchtpu._compile.export": "export_stablehlo",
    "torchtpu._hints": "mark_dynamic",
    "torchtpu._inspection.explain": "explain forbid_compiles",
    "torchtpu._inspection.numerics": "compare_with_cpu detect_nonfinite",
    "torchtpu._modes": "EagerMode Precision precision set_eager_mode",
    "torchtpu._rehearsal.report": "rehearse",
    "torchtpu.tpu": "stats reset_stats",
    "torchtpu.tpu._devices": "device set_device synchronize",
    "torchtpu.tpu._memory": "LiveTensor memory_allocated",
    "torchtpu.tpu._random": "manual_seed",
    "torchtpu.tpu._streams": "Event Stream",
}


def unpickled(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_checkpoint_with_our_enums_loads(weights_only):
    with torch.serialization.safe_globals([torch.tpu.EagerMode, torch.tpu.Precision]):
        state = torch.load(CHECKPOINT, weights_only=weights_only)
    assert state["mode"] is torch.tpu.EagerMode.STRICT and state["precision"] is torch.tpu.Precision.HIGH
    assert state["weight"].is_tpu and state["weight"].tolist() == [0, 1, 2]


def test_our_enums_are_still_pickled_under_their_first_name():
    for member in (torch.tpu.EagerMode.STRICT, torch.tpu.Precision.HIGH):
        assert "torchtpu._modes" in [argument for _, argument, _ in pickletools.genops(pickle.dumps(member))]


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_pickled_functions_and_classes_are_the_public_ones(module):
    for name in PUBLIC_NAMES[module].split():
        assert unpickled(module, name) is getattr(torch.tpu, name)


def test_pickled_errors_and_results_find_their_classes():
    assert unpickled("torchtpu._chipless", "MissingCompilerError") is aot.MissingCompilerError
    assert unpickled("torchtpu._chipless", "RefusedProgramError") is aot.RefusedProgramError
    assert unpickled("torchtpu._compile.export", "StableHLO")
    assert unpickled("torchtpu.tpu._devices", "DeviceProperties") is type(torch.tpu.get_device_properties())


def test_a_pickle_opens_in_a_process_that_has_imported_nothing():
    script = f"""
        import pickle
        event = pickle.loads({HOST_READ!r})
        from torchtpu._debug.explain import Event
        assert event == Event("read", "float32[2]", "train.py:8", 0.0)
    """
    run_python(script)


def test_the_entry_points_of_an_existing_install_load():
    for value in (
        "torchtpu._autoload:autoload",
        "torchtpu._commands:main",
        "torchtpu._compile.backend:tpu",
        "torchtpu.integrations.vllm:register",
    ):
        assert callable(importlib.metadata.EntryPoint("", value, "").load())
