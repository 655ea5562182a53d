"""Products of a sparse matrix with a dense one: a gather of the dense rows, scaled, and a scatter of their sums.

The gradients are PyTorch's own formulas, which come back to these kernels. All shapes follow from the number of
values, so the host reads nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu._decompositions.sparse import (
    assert_within,
    coordinates,
    has_coordinates,
    is_dense,
    kernel,
    values_of,
    with_values,
)
from torchtpu._decompositions.table import aten, by_rows, decomposes, dynamic_index, expect, fori_loop, own, upcast

_MOST_TERMS = 1 << 26  # Of those that are held at once. A large graph has far more edges than it has nodes.

_ops = torch.library.Library("torchtpu", "FRAGMENT")
# `shape` is that of the sparse matrix, or of a batch of them. `dense` has the same rank.
_ops.define("sparse_mm(Tensor indices, Tensor values, int[] shape, Tensor dense) -> Tensor")
# The elements of `left @ right` at `indices`.
_ops.define("sparse_sampled_mm(Tensor indices, Tensor left, Tensor right) -> Tensor")


def _accumulate(total: Tensor, table: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    return total.index_add(0, rows, upcast(table.index_select(0, columns)) * upcast(values)[:, None])


@decomposes(own.sparse_mm.default)
def sparse_mm(indices: Tensor, values: Tensor, shape: Sequence[int], dense: Tensor) -> Tensor:
    assert_within(indices, shape)
    rows, columns, width = indices[-2], indices[-1], dense.size(-1)
    if len(shape) == 3:
        rows, columns = rows + indices[0] * shape[1], columns + indices[0] * shape[2]
    table, entries = dense.flatten(0, -2), [rows, columns, values]
    total = table.new_zeros(math.prod(shape[:-1]), width, dtype=upcast(values).dtype)
    size = max(_MOST_TERMS // max(width, 1), 1)
    if len(values) > size:

        def body(i: Tensor, total: Tensor, table: Tensor, *blocks: Tensor) -> list[Tensor]:
            return [_accumulate(total, table, *(dynamic_index(x, 0, i) for x in blocks))]

        count = len(values) // size
        total = fori_loop(count, body, [total], [table, *(x[: count * size].view(count, size) for x in entries)])[0]
        entries = [x[count * size :] for x in entries]
    return _accumulate(total, table, *entries).to(values.dtype).view(*shape[:-1], width)


@decomposes(own.sparse_sampled_mm.default)
def sampled_mm(indices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    def dots(rows: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return (upcast(left.index_select(0, rows)) * upcast(right.index_select(0, columns))).sum(1).to(left.dtype)

    assert_within(indices, [left.size(0), right.size(1)])
    return by_rows(dots, left.size(1), list(indices), [left, right.mT])


def _expect_factors(name: str, rank: int, a: Tensor, b: Tensor) -> None:
    fits = a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.size(-1) == b.size(-2)
    expect(fits, f"{name}(): expected {rank}-d shapes that can be multiplied, got {list(a.shape)} and {list(b.shape)}")
    expect(a.dtype == b.dtype, f"{name}(): expected factors of the same dtype, got {a.dtype} and {b.dtype}")
    expect(a.dtype != torch.bool, f"{name}(): expected numbers, got {a.dtype}", NotImplementedError)


def _product(name: str, rank: int, a: Tensor, b: Tensor) -> Tensor | None:
    sparse, dense = (b, a) if is_dense(a) else (a, b)
    if not is_dense(dense) or not has_coordinates(sparse) or sparse.dense_dim():
        return None
    _expect_factors(name, rank, a, b)
    indices, values = coordinates(sparse), values_of(sparse)
    if sparse is a:
        return own.sparse_mm(indices, values, a.shape, b)
    swapped = torch.cat([indices[:-2], indices[-1:], indices[-2:-1]])
    return own.sparse_mm(swapped, values, [*b.shape[:-2], b.size(-1), b.size(-2)], a.mT).mT.contiguous()


def _sum(name: str, start: Tensor, product: Tensor | None, beta: complex, alpha: complex) -> Tensor | None:
    if product is None or not is_dense(start):
        return None
    expect(start.dtype == product.dtype, f"{name}(): expected an input of dtype {product.dtype}, got {start.dtype}")
    start = start.expand(product.shape)
    if not product.is_floating_point() and not product.is_complex():
        beta, alpha = int(beta.real), int(alpha.real)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(start, alpha=beta)


def mm(a: Tensor, b: Tensor) -> Tensor | None:
    return _product("mm", 2, a, b)


def bmm(a: Tensor, b: Tensor) -> Tensor | None:
    return _product("bmm", 3, a, b)


def mv(a: Tensor, vector: Tensor) -> Tensor | None:
    expect(vector.dim() == 1, f"mv(): expected a vector, got shape {list(vector.shape)}")
    product = _product("mv", 2, a, vector[:, None]) if is_dense(vector) else None
    return None if product is None else product.squeeze(1)


def addmm(start: Tensor, a: Tensor, b: Tensor, *, beta: complex, alpha: complex) -> Tensor | None:
    return _sum("addmm", start, _product("addmm", 2, a, b), beta, alpha)


def addmv(start: Tensor, a: Tensor, vector: Tensor, *, beta: complex, alpha: complex) -> Tensor | None:
    return _sum("addmv", start, mv(a, vector), beta, alpha)


def _into(function: Callable[..., Tensor | None], *args: Tensor, out: Tensor, **factors: Any) -> Tensor | None:
    if not is_dense(out) or (result := function(*args, **factors)) is None:
        return None
    expected, given = f"{result.dtype} on {result.device}", f"{out.dtype} on {out.device}"
    expect(expected == given, f"{function.__name__}(): expected an output of {expected}, got {given}")
    return out.resize_(result.shape).copy_(result)


def _in_place(function: Callable[..., Tensor | None], start: Tensor, *args: Tensor, **factors: Any) -> Tensor | None:
    if (result := function(start, *args, **factors)) is None:
        return None
    expect(start.shape == result.shape, f"{function.__name__}_(): expected an input of shape {list(result.shape)}")
    return start.copy_(result)


for _function in (mm, bmm, mv, addmm, addmv):
    kernel(getattr(aten, _function.__name__).default)(_function)
    kernel(getattr(aten, _function.__name__).out)(functools.partial(_into, _function))
kernel(aten.addmm_.default)(functools.partial(_in_place, addmm))
kernel(aten.addmv_.default)(functools.partial(_in_place, addmv))


@kernel(aten.sparse_sampled_addmm.default)
def sampled_addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: complex, alpha: complex) -> Tensor | None:
    """It gives the gradient of a CSR factor."""
    is_plain = x.layout == torch.sparse_csr and is_dense(a) and is_dense(b) and x.dim() == a.dim() == b.dim() == 2
    if not is_plain or x.shape != (a.size(0), b.size(1)) or x.dtype != a.dtype:
        return None
    _expect_factors("sampled_addmm", 2, a, b)
    return with_values(x, own.sparse_sampled_mm(coordinates(x), a, b) * alpha + x.values() * beta)
