"""Just enough of the sparse COO layout for the gradients of embeddings, and the optimizers that take them.

A sparse tensor is a pair of dense ones. Every op on it that is not here is refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, expect, implement
from torchtpu._torch_compat import OpOverload, sparse_cpu_kernel


def _kernel(op: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        implement(op, function, "SparsePrivateUse1")
        return function

    return register


# The CPU's kernels for these only rearrange the pair, or call dense ops on it.
for _op in (
    aten._sparse_coo_tensor_with_dims.default,
    aten._sparse_coo_tensor_with_dims_and_tensors.default,
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.clone.default,
    aten.copy_.default,
    aten.copy_sparse_to_sparse_.default,
    aten.resize_as_sparse_.default,
    aten.sparse_resize_.default,
    aten.sparse_resize_and_clear_.default,
    aten.zero_.default,
    aten._indices.default,
    aten._values.default,
    aten.indices.default,
    aten.values.default,
    aten._nnz.default,
    aten.sparse_dim.default,
    aten.dense_dim.default,
    aten.is_coalesced.default,
    aten._coalesced_.default,
):
    _kernel(_op)(sparse_cpu_kernel(_op))


def _like(x: Tensor, indices: Tensor, values: Tensor, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, x.shape, is_coalesced=coalesced, check_invariants=False)


@_kernel(aten._coalesce.default)
def coalesce(x: Tensor) -> Tensor:
    indices, values = x._indices(), x._values()
    if not x._nnz():
        return _like(x, indices, values, True)
    places, run = indices.unique(dim=1, return_inverse=True)
    return _like(x, places, values.new_zeros(places.size(1), *values.shape[1:]).index_add_(0, run, values), True)


@_kernel(aten.add.Tensor)
def add(a: Tensor, b: Tensor, *, alpha: float = 1) -> Tensor:
    expect(b.is_sparse and a.shape == b.shape, "add(): expected the second tensor to be sparse, and of the same shape")
    if not a.is_sparse:
        return a.index_put(tuple(b._indices()), (b._values() * alpha).to(a.dtype), accumulate=True)
    return _like(a, torch.cat([a._indices(), b._indices()], 1), torch.cat([a._values(), b._values() * alpha]), False)


@_kernel(aten._to_dense.default)
def to_dense(x: Tensor, dtype: torch.dtype | None = None, _masked_grad: bool | None = None) -> Tensor:
    return add(x._values().new_zeros(x.shape, dtype=dtype), x)


@_kernel(aten.sparse_mask.default)
def sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    return _like(mask, mask._indices(), x[tuple(mask._indices())], mask.is_coalesced())


def _scale(op: Callable[..., Tensor], x: Tensor, *factors: Tensor | float) -> Tensor:
    is_scaling = x.is_sparse and all(not isinstance(f, Tensor) or (f.dim() == 0 and not f.is_sparse) for f in factors)
    message = "the tpu device can only scale a sparse tensor; keep this one on the CPU"
    expect(is_scaling, message, NotImplementedError)
    return _like(x, x._indices(), op(x._values(), *factors), x.is_coalesced())


def _in_place(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(function(x, *args, **kwargs))


_kernel(aten.add_.Tensor)(functools.partial(_in_place, add))
for _name, _overload in (
    ("mul", "Tensor"),
    ("mul", "Scalar"),
    ("div", "Tensor"),
    ("div", "Scalar"),
    ("neg", "default"),
):
    _function = _kernel(getattr(getattr(aten, _name), _overload))(functools.partial(_scale, getattr(torch, _name)))
    _kernel(getattr(getattr(aten, _name + "_"), _overload))(functools.partial(_in_place, _function))
