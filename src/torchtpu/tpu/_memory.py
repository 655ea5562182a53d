"""Memory statistics. "Allocated" is the bytes of live tensors, computed or not; "reserved", the plugin's own count."""

from typing import Any

import torch

from torchtpu.tpu._devices import Device, index_of, init, is_initialized


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device))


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


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes of `device`."""
    init()
    return torch.accelerator.get_memory_info(index_of(device))


def empty_cache() -> None:
    """Does nothing: a buffer goes back to the plugin as soon as no tensor needs it."""
