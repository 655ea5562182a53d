"""`torch.tpu`: the counterpart of `torch.cuda`."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import OutOfMemoryError

from torchtpu import _C
from torchtpu._runtime import modes, startup
from torchtpu._runtime.modes import EagerMode, Precision, precision, set_eager_mode
from torchtpu._runtime.padding import mark_dynamic
from torchtpu._runtime.sync_debug import get_sync_debug_mode, set_sync_debug_mode
from torchtpu._torch_compat import causes_graph_break
from torchtpu.tpu import _memory as memory
from torchtpu.tpu import _random as random
from torchtpu.tpu import _streams as streams
from torchtpu.tpu import amp, distributed, graphs, nvtx, ops, pallas, profiler
from torchtpu.tpu._devices import (
    TpuVersion,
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
    is_tf32_supported,
    set_device,
    synchronize,
)
from torchtpu.tpu._left_out import refusal
from torchtpu.tpu._memory import (
    LiveTensor,
    empty_cache,
    ipc_collect,
    live_tensors,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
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
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)
from torchtpu.tpu.distributed import topology_aware_mesh
from torchtpu.tpu.graphs import TPUGraph, graph, graph_pool_handle, make_graphed_callables

__all__ = [
    "EagerMode",
    "Event",
    "LiveTensor",
    "OutOfMemoryError",
    "Precision",
    "Stream",
    "StreamContext",
    "TPUGraph",
    "TpuVersion",
    "allow_excess_precision",
    "amp",
    "compare_with_cpu",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "detect_nonfinite",
    "device",
    "device_count",
    "device_of",
    "distributed",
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
    "get_sync_debug_mode",
    "graph",
    "graph_pool_handle",
    "graphs",
    "has_half",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "live_tensors",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "mark_dynamic",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "nvtx",
    "ops",
    "pallas",
    "precision",
    "profiler",
    "random",
    "rehearse",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stats",
    "stream",
    "streams",
    "synchronize",
    "topology_aware_mesh",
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

has_half = True
# Scripts for Google's torch_tpu set it. It permits and does not oblige, and each result is rounded to its dtype anyway.
allow_excess_precision = False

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
            refusal("torch.tpu")(name)
        return getattr(importlib.import_module(_IMPORTED_AT_FIRST_USE[name]), name)

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing replays the device's random numbers only if this is true."""
        return is_initialized()

    @property
    def default_generators(self) -> tuple[torch.Generator, ...]:
        return tuple(_C.default_generator(index) for index in range(device_count()))


sys.modules[__name__].__class__ = _Module
# `from torch.tpu.amp import autocast` looks there, and would otherwise load a second copy of the module.
sys.modules.update({f"torch.tpu.{x}": globals()[x] for x in __all__ if isinstance(globals().get(x), types.ModuleType)})
