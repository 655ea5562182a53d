"""Embedding bags: a lookup, and a reduction of each bag's rows."""

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, implement, iota, upcast

_SUM, _MEAN, _MAX = range(3)


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    expect(ids.dim() == 1 and offsets.dim() == 1, "embedding_bag(): expected 1-d indices and offsets")
    expect(table.is_floating_point(), f"embedding_bag(): expected a floating-point weight, got {table.dtype}")
    expect(len(offsets) >= has_last_offset, "embedding_bag(): expected at least one offset with include_last_offset")
    if weights is not None:
        fits = mode == _SUM and weights.shape == ids.shape and weights.dtype == table.dtype
        expect(fits, "embedding_bag(): expected mode 'sum', and one weight of the table's dtype for each index")
    in_order = (offsets[:1] == 0).all() & (offsets.diff() >= 0).all() & (offsets <= len(ids)).all()
    torch._assert_async(in_order, "expected offsets that rise from 0 to at most the number of indices")

    # Indices that belong to no bag go to an extra bag at the end, which is dropped.
    count = len(offsets) - has_last_offset
    bag = torch.searchsorted(offsets.long(), iota(len(ids), ids), right=True) - 1
    bag = torch.where((ids == padding) | (bag < 0), count, bag)
    sizes = bag.new_zeros(count + 1).index_add(0, bag, torch.ones_like(bag))
    rows = upcast(torch.embedding(table, ids))
    result = rows.new_zeros(count + 1, rows.size(1))
    max_indices = sizes[:count]
    if mode == _MAX:
        each = bag[:, None].expand_as(rows)
        result = result.scatter_reduce(0, each, rows, "amax", include_self=False)
        place = torch.where((rows == result[bag]) | rows.isnan(), iota(len(ids), ids)[:, None], len(ids))
        first = torch.full_like(result, len(ids), dtype=torch.long).scatter_reduce(0, each, place, "amin")
        max_indices = torch.cat([ids.long(), bag.new_zeros(1)])[first[:count]]
    else:
        result = result.index_add(0, bag, rows if weights is None else rows * weights[:, None])
        result = result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result
    return result[:count].to(table.dtype), bag.to(ids.dtype), sizes[:count].to(ids.dtype), max_indices.to(ids.dtype)


@decomposes(aten.embedding_renorm_.default)
def renorm(table: Tensor, ids: Tensor, most: float, p: float) -> Tensor:
    rows = table[ids.flatten()]
    norms = torch.linalg.vector_norm(upcast(rows), p, dim=1, keepdim=True)
    return table.index_put(
        (ids.flatten(),), torch.where(norms > most, rows * (most / (norms + 1e-7)), rows).to(table.dtype)
    )


def _for_each_index(grad: Tensor, bag: Tensor) -> Tensor:
    return torch.nn.functional.pad(upcast(grad), (0, 0, 0, 1))[bag]


def _row_grads(grad: Tensor, bag: Tensor, sizes: Tensor, mode: int, weights: Tensor | None) -> Tensor:
    row_grads = _for_each_index(upcast(grad) / sizes.clamp(min=1)[:, None] if mode == _MEAN else grad, bag)
    return row_grads if weights is None else row_grads * weights[:, None]


@decomposes(aten._embedding_bag_dense_backward.default)
def dense_backward(
    grad: Tensor,
    ids: Tensor,
    bag: Tensor,
    sizes: Tensor,
    max_indices: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    if mode == _MAX:
        row_grads = torch.where(sizes[:, None] > 0, grad, 0)
        return grad.new_zeros(rows, grad.size(1)).scatter_add(0, max_indices.long(), row_grads)
    row_grads = _row_grads(grad, bag, sizes, mode, weights)
    return aten.embedding_dense_backward(row_grads, ids, rows, padding, by_frequency).to(grad.dtype)


def backward(
    grad: Tensor,
    ids: Tensor,
    _offsets: Tensor,
    bag: Tensor,
    sizes: Tensor,
    max_indices: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if sparse:
        row_grads = _row_grads(grad, bag, sizes, mode, weights).to(grad.dtype)
        return aten.embedding_backward(row_grads, ids, rows, padding, by_frequency, True)
    return aten._embedding_bag_dense_backward(
        grad, ids, bag, sizes, max_indices, rows, by_frequency, mode, weights, padding
    )


# Its result may be sparse, which a decomposition's cannot be.
implement("_embedding_bag_backward", backward, "PrivateUse1")


@decomposes(aten._embedding_bag_per_sample_weights_backward.default)
def weights_backward(grad: Tensor, table: Tensor, ids: Tensor, _offsets: Tensor, bag: Tensor, *_rest: int) -> Tensor:
    return (_for_each_index(grad, bag) * table[ids]).sum(1).to(grad.dtype)
