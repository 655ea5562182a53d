"""Copies of views whose CPU kernels check their arguments otherwise than the views do."""

import torch
from torch import Tensor

from torchtpu._decompositions.table import expect, implement


def _narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    expect(dim < x.dim(), f"narrow_copy(): expected a dimension of shape {tuple(x.shape)}, got {dim}")
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


def _narrow_copy_into(x: Tensor, dim: int, start: int, length: int, *, out: Tensor) -> Tensor:
    expect(x.dtype == out.dtype, f"narrow_copy(): expected out= to have dtype {x.dtype}, got {out.dtype}")
    part = _narrow_copy(x, dim, start, length)
    return out.resize_(part.shape).copy_(part)


implement("narrow_copy", _narrow_copy, "PrivateUse1")
implement("narrow_copy.out", _narrow_copy_into, "PrivateUse1")
