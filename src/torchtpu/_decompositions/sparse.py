"""Sparse tensors: conversions between layouts, and the arithmetic that autograd and the optimizers need.

A sparse tensor is made of dense ones, and a kernel here calls dense ops on those. One that gives None has declined,
and the op then runs on the CPU, as do all that have no kernel. csrc/device/aten/sparse.cpp registers them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, implement, iota, own
from torchtpu._torch_compat import OpOverload

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor | None])

KERNELS: dict[OpOverload, Callable[..., Tensor | None]] = {}

_ops = torch.library.Library("torchtpu", "FRAGMENT")
_ops.define("sparse_indices(Tensor indices, int[] shape) -> Tensor")
_ops.define("sparse_decompress(Tensor starts, Tensor indices, bool by_column) -> Tensor")


def kernel(*ops: OpOverload) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(ops, function))
        return function

    return register


# ---- The parts of a tensor ----


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided


def has_coordinates(x: Tensor) -> bool:
    """Whether it is COO, or else CSR or CSC without batch dimensions."""
    return x.is_sparse or (x.layout in (torch.sparse_csr, torch.sparse_csc) and x.dim() == 2 + x.dense_dim())


def values_of(x: Tensor) -> Tensor:
    return x._values() if x.is_sparse else x.values()


def _compressed_indices(x: Tensor) -> tuple[Tensor, Tensor]:
    by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    return (x.crow_indices(), x.col_indices()) if by_row else (x.ccol_indices(), x.row_indices())


def coordinates(x: Tensor) -> Tensor:
    """A row for each sparse dimension, and a column for each value. Nothing has checked their range yet."""
    if x.is_sparse:
        return x._indices()
    (starts, indices), by_column = _compressed_indices(x), x.layout == torch.sparse_csc
    count = x.size(1 if by_column else 0) + 1
    expect(starts.shape == (count,), f"expected {count} compressed indices, got shape {tuple(starts.shape)}")
    expect(indices.shape == x.values().shape[:1], "expected as many indices as values in a sparse tensor")
    return own.sparse_decompress(starts, indices, by_column)


@decomposes(own.sparse_decompress.default)
def decompress(starts: Tensor, indices: Tensor, by_column: bool) -> Tensor:
    count = len(indices)
    in_order = (starts[0] == 0) & (starts.diff() >= 0).all() & (starts[-1] == count)
    torch._assert_async(in_order, "expected compressed indices that rise from 0 to the number of values")
    inner = starts[1:-1]
    lines = starts.new_zeros(count + 1).index_add(0, inner, torch.ones_like(inner))[:count].cumsum(0)
    pair = [lines.to(indices.dtype), indices]
    return torch.stack(pair[::-1] if by_column else pair)


def assert_within(indices: Tensor, shape: Sequence[int]) -> None:
    """For a decomposition. Indexing would take a negative index from the end, and a flattened one may hide any."""
    for row, size in zip(indices, shape, strict=False):
        torch._assert_async(((row >= 0) & (row < size)).all(), "expected the indices of a sparse tensor in its shape")


@decomposes(own.sparse_indices.default)
def checked_indices(indices: Tensor, shape: Sequence[int]) -> Tensor:
    assert_within(indices, shape)
    return indices.clone()


def validate_compressed_indices(by_row: bool, starts: Tensor, indices: Tensor, *sizes: int) -> None:
    """It must raise at once, so the host reads the indices in any case."""
    aten._validate_compressed_sparse_indices(by_row, starts.cpu(), indices.cpu(), *sizes)


implement(aten._validate_compressed_sparse_indices.default, validate_compressed_indices, "PrivateUse1")


def places(x: Tensor) -> tuple[Tensor, ...]:
    """The index of `x`'s values into a dense tensor of its shape."""
    return own.sparse_indices(coordinates(x), x.shape).unbind()


def _coo(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=False
    )


def _compressed(starts: Tensor, indices: Tensor, values: Tensor, shape: torch.Size, layout: torch.layout) -> Tensor:
    return torch.sparse_compressed_tensor(
        starts, indices, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """The indices are copied, since `t_()` writes to them."""
    if x.is_sparse:
        return _coo(x._indices().clone(), values, x.shape, x.is_coalesced())
    starts, indices = _compressed_indices(x)
    return _compressed(starts.clone(), indices.clone(), values, x.shape, x.layout)


# ---- Conversions ----


@kernel(aten._coalesce.default)
def coalesce(x: Tensor) -> Tensor | None:
    if not x.is_sparse or not x.sparse_dim():
        return None
    indices, values = x._indices(), x._values()
    if not x._nnz():
        return _coo(indices, values, x.shape, True)
    unique, run = indices.unique(dim=1, return_inverse=True)
    return _coo(unique, values.new_zeros(unique.size(1), *values.shape[1:]).index_add_(0, run, values), x.shape, True)


@decomposes(aten._convert_indices_from_coo_to_csr.default)
def compress(lines: Tensor, count: int, *, out_int32: bool) -> Tensor:
    assert_within(lines.reshape(1, -1), [count])
    return torch.searchsorted(lines.flatten().long(), iota(count + 1, lines), out_int32=out_int32)


def _as_coo(x: Tensor) -> Tensor:
    if x.is_sparse:
        return x
    return _coo(coordinates(x).long(), x.values().clone(), x.shape, x.layout == torch.sparse_csr or x._nnz() < 2)


def _convert(x: Tensor, layout: torch.layout, index_type: torch.dtype) -> Tensor:
    if layout == torch.sparse_coo:
        return _as_coo(x)
    by_column = layout == torch.sparse_csc
    ordered = (_as_coo(x).transpose(0, 1) if by_column else _as_coo(x)).coalesce()
    lines, indices = ordered._indices()
    starts = torch._convert_indices_from_coo_to_csr(lines, ordered.size(0), out_int32=index_type == torch.int)
    return _compressed(starts, indices.to(index_type, copy=True), ordered._values().clone(), x.shape, layout)


def _index_type(x: Tensor) -> torch.dtype:
    return torch.long if x.is_sparse else _compressed_indices(x)[0].dtype


@kernel(aten._to_sparse.default)
def to_sparse(x: Tensor, *, layout: torch.layout | None, blocksize: Any = None, dense_dim: int | None) -> Tensor | None:
    layout = layout or torch.sparse_coo
    is_plain = blocksize is None and dense_dim is None and has_coordinates(x) and x.sparse_dim() == 2
    if not is_plain or layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        return None
    return _convert(x, layout, _index_type(x))


@kernel(aten._to_sparse.sparse_dim)
def to_coo(x: Tensor, sparse_dim: int) -> Tensor | None:
    return to_sparse(x, layout=None, dense_dim=None) if sparse_dim == 2 else None


@kernel(aten._to_sparse_csr.default)
def to_csr(x: Tensor, dense_dim: int | None) -> Tensor | None:
    return to_sparse(x, layout=torch.sparse_csr, dense_dim=dense_dim)


@kernel(aten._to_sparse_csc.default)
def to_csc(x: Tensor, dense_dim: int | None) -> Tensor | None:
    return to_sparse(x, layout=torch.sparse_csc, dense_dim=dense_dim)


@kernel(aten._to_dense.default)
def to_dense(x: Tensor, dtype: torch.dtype | None, _masked_grad: bool | None) -> Tensor | None:
    return add(values_of(x).new_zeros(x.shape, dtype=dtype), x)


# ---- Arithmetic ----


def _keys(x: Tensor) -> Tensor:
    """The row-major position of each value."""
    sizes = x.shape[: x.sparse_dim()]
    return torch.stack([row.long() * math.prod(sizes[dim + 1 :]) for dim, row in enumerate(places(x))]).sum(0)


def _look_up(x: Tensor, wanted: Tensor) -> Tensor:
    """The sum of `x`'s values at each key. Coalescing `x` first would make the host read how many it has."""
    keys, values = _keys(x), values_of(x)
    ordered = keys.sort().values
    totals = torch.zeros_like(values).index_add_(0, torch.searchsorted(ordered, keys), values)
    found = torch.searchsorted(ordered, wanted).clamp(max=len(keys) - 1)
    return totals[found].masked_fill((ordered[found] != wanted).view(-1, *[1] * x.dense_dim()), 0)


@kernel(aten.sparse_mask.default)
def sparse_mask(x: Tensor, mask: Tensor) -> Tensor | None:
    if not has_coordinates(mask) or not mask.sparse_dim() or x.shape != mask.shape:
        return None
    if is_dense(x):
        return with_values(mask, x[places(mask)])
    if not has_coordinates(x) or x.sparse_dim() != mask.sparse_dim():
        return None
    if not x._nnz():
        return with_values(mask, torch.zeros_like(values_of(mask), dtype=x.dtype))
    return with_values(mask, _look_up(x, _keys(mask)))


@kernel(aten.add.Tensor)
def add(a: Tensor | complex, b: Tensor | complex, *, alpha: float = 1) -> Tensor | None:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or not has_coordinates(b) or a.shape != b.shape:
        return None
    dtype = torch.promote_types(a.dtype, b.dtype)
    if not b.sparse_dim() or (not torch.can_cast(torch.result_type(b, alpha), dtype) and alpha != 1):
        return None
    values = values_of(b).to(dtype) if alpha == 1 else values_of(b).to(dtype) * alpha
    if is_dense(a):
        return a.to(dtype).index_put(places(b), values, accumulate=True)
    if a.layout != b.layout or not has_coordinates(a) or a.sparse_dim() != b.sparse_dim():
        return None
    indices = torch.cat([coordinates(a), coordinates(b)], 1).long()
    total = _coo(indices, torch.cat([values_of(a), values]), a.shape, False)
    if not a.is_sparse:
        return _convert(total, a.layout, torch.promote_types(_index_type(a), _index_type(b)))
    # Or a sparse parameter would grow with each step. An embedding's gradients are not coalesced, and need no read.
    return total.coalesce() if b.is_coalesced() else total


@kernel(aten.add_.Tensor)
def add_in_place(a: Tensor, b: Tensor | complex, *, alpha: float) -> Tensor | None:
    total = add(a, b, alpha=alpha)
    if total is None or not torch.can_cast(total.dtype, a.dtype):
        return None
    # Unlike a COO tensor, a compressed one takes a copy of only as many values as it has.
    return (a if is_dense(a) or a.is_sparse else a.resize_as_sparse_(total)).copy_(total)


def _scale(name: str, x: Tensor | complex, *factors: Tensor | complex) -> Tensor | None:
    if not isinstance(x, Tensor) or is_dense(x):
        return None
    if any(isinstance(factor, Tensor) and (factor.dim() > 0 or not is_dense(factor)) for factor in factors):
        return None
    values = getattr(values_of(x), name)(*factors)
    return x if name.endswith("_") else with_values(x, values)


for _name in ("mul", "mul_", "div", "div_"):
    kernel(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(functools.partial(_scale, _name))
for _name in ("neg", "neg_"):
    kernel(getattr(aten, _name).default)(functools.partial(_scale, _name))
