"""Memory statistics. "Allocated" is the bytes of live tensors, computed or not; "reserved", the plugin's own count."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from torchtpu import _C
from torchtpu._torch_compat import causes_graph_break
from torchtpu._utils import formatting
from torchtpu.tpu._devices import Device, index_of, init, is_initialized


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, last = key.split(".")
        functools.reduce(lambda level, name: level.setdefault(name, {}), path, nested)[last] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    if is_initialized():
        torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    if is_initialized():
        torch.accelerator.reset_accumulated_memory_stats(index_of(device))


# Older names, which scripts still call. As on CUDA, either reset is of all peaks.
memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes of `device`."""
    init()
    return torch.accelerator.get_memory_info(index_of(device))


class LiveTensor(NamedTuple):
    bytes: int
    line: str


@causes_graph_break
def live_tensors(device: Device = None) -> list[LiveTensor]:
    """Each storage that is in use, the largest first, with the line that made it. Views share one."""
    index = index_of(device)
    return sorted((LiveTensor(size, line) for where, size, line in _C.live_storages() if where == index), reverse=True)


@causes_graph_break
def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """The live tensors as two tables: by the line that made them, and by size."""
    tensors, shown = live_tensors(device), 5 if abbreviated else 15
    made = defaultdict(list)
    for size, line in tensors:
        made[line].append(size)
    lines = sorted(made, key=lambda line: -sum(made[line]))[:shown]
    by_line = [[formatting.size(sum(made[line])), str(len(made[line])), line] for line in lines]
    largest = [[formatting.size(size), line] for size, line in tensors[:shown]]
    total, peak = (formatting.size(x) for x in (sum(size for size, _ in tensors), max_memory_allocated(device)))
    tables = map(formatting.align, ([["Total", "Tensors", "Made at"], *by_line], [["Largest", "Made at"], *largest]))
    return "\n\n".join([f"tpu:{index_of(device)} holds {total} in {len(tensors)} tensors; its peak is {peak}", *tables])


def ipc_collect() -> None:
    """There is never anything to collect: a tensor goes to another process as a copy."""


def empty_cache() -> None:
    """Frees the few numbers that programs keep on the device. A tensor's buffer is freed once nothing needs it."""
    if is_initialized():
        torch.accelerator.empty_cache()
