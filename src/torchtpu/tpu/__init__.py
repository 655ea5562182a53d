"""`torch.tpu`: the counterpart of `torch.cuda`."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from torchtpu import _C
from torchtpu._runtime import modes, startup
from torchtpu._runtime.modes import EagerMode, Precision, precision, set_eager_mode
from torchtpu._runtime.padding import mark_dynamic
from torchtpu._torch_compat import causes_graph_break
from torchtpu.tpu import ops, pallas
from torchtpu.tpu._devices import (
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torchtpu.tpu._memory import (
    LiveTensor,
    empty_cache,
    live_tensors,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torchtpu.tpu._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torchtpu.tpu._streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)

__all__ = [
    "EagerMode",
    "Event",
    "LiveTensor",
    "Precision",
    "Stream",
    "compare_with_cpu",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "detect_nonfinite",
    "device",
    "device_count",
    "device_of",
    "eager_mode",
    "empty_cache",
    "explain",
    "export_stablehlo",
    "forbid_compiles",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "live_tensors",
    "manual_seed",
    "manual_seed_all",
    "mark_dynamic",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "ops",
    "pallas",
    "precision",
    "rehearse",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stats",
    "stream",
    "synchronize",
    "translate_cuda",
]

eager_mode: EagerMode
default_generators: tuple[torch.Generator, ...]
compare_with_cpu: Callable[..., Any]
detect_nonfinite: Callable[..., Any]
explain: Callable[..., Any]
export_stablehlo: Callable[..., Any]
forbid_compiles: Callable[..., Any]
rehearse: Callable[..., Any]
translate_cuda: Callable[..., Any]

# Imported on first access, to keep `import torch` quick.
_IMPORTED_AT_FIRST_USE = {
    "compare_with_cpu": "torchtpu._debug.numerics",
    "detect_nonfinite": "torchtpu._debug.numerics",
    "explain": "torchtpu._debug.explain",
    "export_stablehlo": "torchtpu._compile.export",
    "forbid_compiles": "torchtpu._debug.explain",
    "rehearse": "torchtpu._rehearsal.report",
    "translate_cuda": "torchtpu._translation",
}

# PyTorch calls these by name.
_lazy_init = startup.start
_is_in_bad_fork = _C.in_forked_child


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast("tpu")` takes."""
    return [torch.bfloat16, torch.float16]


@causes_graph_break
def stats() -> dict[str, Any]:
    """What the device has done since `reset_stats`.

    The keys are `compiles` (runs of XLA), `compile_seconds`, `cache_hits`, `loads` (those hits that came from the disk
    cache or a bundle), `borrows` (steps that ran the program of a like step, to save a compile), `launches`,
    `host_reads` and `fallbacks`, which maps each op that ran on the CPU to how often it did.
    """
    return _C.stats()


@causes_graph_break
def reset_stats() -> None:
    """Sets the counts of `stats` to zero."""
    _C.reset_stats()


class _Module(types.ModuleType):
    @property
    def eager_mode(self) -> EagerMode:
        return modes.current()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        modes.assign(mode)

    def __getattr__(self, name: str) -> Any:
        if name not in _IMPORTED_AT_FIRST_USE:
            raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_AT_FIRST_USE[name]), name)

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing replays the device's random numbers only if this is true."""
        return is_initialized()

    @property
    def default_generators(self) -> tuple[torch.Generator, ...]:
        return tuple(_C.default_generator(index) for index in range(device_count()))


sys.modules[__name__].__class__ = _Module
