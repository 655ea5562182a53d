"""Hints that a size will vary, which spare the engine from learning it."""

import operator

import torch

from torchtpu import _C, _torch_compat

_LARGEST_BOUND = 1 << 28


def mark_dynamic(tensor: torch.Tensor, dim: int, *, max: int | None = None) -> None:
    """Says that `dim` has other sizes at other steps, so that even the first program with this one is padded.

    With `max`, all sizes share one program that is padded to it. Mark each step's batch, before it is used.
    """
    size = tensor.size(dim)
    if max is not None and not size <= operator.index(max) <= _LARGEST_BOUND:
        raise ValueError(f"mark_dynamic(): expected max to be between the size {size} and {_LARGEST_BOUND}, got {max}")
    if size > 1:
        _C.hint_size(size, max or 0)


def bounds_of(example: object) -> dict[int, int | None]:
    """The dimensions of a traced tensor that torch.compile takes to vary on their own, and the user's limits."""
    return _torch_compat.dynamic_dims(example, _LARGEST_BOUND) if isinstance(example, torch.Tensor) else {}
