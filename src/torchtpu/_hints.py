"""Hints that a size will vary, which spare the engine from learning it."""

import operator
from typing import Any

import torch

from torchtpu import _C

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


def _declared_max(size: Any) -> int | None:
    """What `torch._dynamo.mark_dynamic` was given. The symbol's own range will not do: guards put vast limits there."""
    for tracked in size.node.shape_env.tracked_fakes or ():
        for dim, constraint in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", ())):
            marked = tracked.fake.size(dim)
            if hasattr(constraint, "vr") and isinstance(marked, torch.SymInt) and marked.node.expr == size.node.expr:
                return int(constraint.vr.upper) if constraint.vr.upper <= _LARGEST_BOUND else None
    return None


def bounds_of(example: object) -> dict[int, int | None]:
    """The dimensions of a traced tensor that torch.compile takes to vary on their own, and the user's limits."""
    sizes = enumerate(example.shape if isinstance(example, torch.Tensor) else ())
    return {dim: _declared_max(n) for dim, n in sizes if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol}
