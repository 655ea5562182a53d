"""`torch.tpu.ops`: ops that a TPU has and PyTorch does not name."""

import torch
from torch import Tensor

__all__ = ["ragged_dot"]


def ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiplies each group of rows of `lhs` (m, k) by its own matrix of `rhs` (groups, k, n). Other rows give 0."""
    if lhs.dim() != 2 or rhs.dim() != 3 or lhs.size(1) != rhs.size(1) or group_sizes.shape != rhs.shape[:1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (lhs, rhs, group_sizes))
        raise ValueError(f"ragged_dot(): expected the shapes (m, k), (groups, k, n) and (groups,), got {shapes}")
    if group_sizes.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ragged_dot(): expected int32 or int64 group sizes, got {group_sizes.dtype}")
    return torch._grouped_mm(lhs, rhs, group_sizes.cumsum(0, dtype=torch.int32))
