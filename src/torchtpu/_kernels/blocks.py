"""Flash attention in plain ops: a loop over blocks of scores, whose memory is linear in the length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtpu._decompositions.table import dynamic_index, dynamic_update, fori_loop, iota, upcast, vjp

BLOCK = 512  # As in the C++ lowering of attention.


@dataclass(frozen=True)
class Tile:
    """One block of scores: its place in the grid, and the positions of its queries and keys."""

    row: Tensor
    column: Tensor
    queries: Tensor
    keys: Tensor

    def of(self, x: Tensor) -> Tensor:
        """Its part of what `tiled` gave."""
        x = dynamic_index(x, 0, self.row) if len(x) > 1 else x[0]
        return dynamic_index(x, 0, self.column) if len(x) > 1 else x[0]


def tiled(x: Tensor, rows: int, columns: int) -> Tensor:
    """An array over queries and keys as a grid of blocks. Where its size is 1, all blocks share it."""
    x = x.unflatten(3, (columns if x.size(3) > 1 else 1, -1)).unflatten(2, (rows if x.size(2) > 1 else 1, -1))
    return x.permute(2, 4, 0, 1, 3, 5)


BlockFunction = Callable[..., Tensor]  # Takes a block, its Tile and then the extras.


@dataclass(frozen=True)
class Blocks:
    """Its arrays are over (batch, head, position, feature), in whole blocks."""

    active: Tensor  # For each block of the grid, whether any of its scores is unmasked.
    scale: float
    extras: Sequence[Tensor]  # All the tensors that `modify` and `drop` use.
    modify: BlockFunction  # Gives -inf for a masked score.
    drop: BlockFunction = lambda weights, *_: weights
    checks: bool = False

    def _loop(
        self, body: Callable[..., list[Tensor]], state: list[Tensor], q: Tensor, k: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        columns, flags = self.active.size(1), self.active.flatten()
        order = (~flags).int().argsort(stable=True)

        def step(i: Tensor, *values: Tensor) -> list[Tensor]:
            place = dynamic_index(values[-1], 0, i)
            row, column = place // columns, place % columns
            queries, keys = (n * size + iota(size, i) for n, size in ((row, q.size(3)), (column, k.size(3))))
            return body(Tile(row, column, queries, keys), *values[:-1])

        return fori_loop(flags.sum(), step, state, [q, k, *rest, *self.extras, order], checks=self.checks)

    def _split(self, x: Tensor, dim: int) -> Tensor:
        return x.unflatten(2, (self.active.size(dim), -1)).movedim(2, 0).contiguous()

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the logsumexp and the maximum of each row of scores."""

        def body(tile: Tile, sums: Tensor, row_sums: Tensor, row_maxes: Tensor, *fixed: Tensor) -> list[Tensor]:
            (q, k, v), extras, i = fixed[:3], fixed[3:], tile.row
            raw = _product(dynamic_index(q, 0, i), dynamic_index(k, 0, tile.column).mT) * self.scale
            scores = self.modify(raw, tile, *extras)
            row_max = torch.maximum(dynamic_index(row_maxes, 0, i), scores.amax(-1))
            weights = (scores - _finite(row_max)[..., None]).exp()
            rescale = (dynamic_index(row_maxes, 0, i) - _finite(row_max)).exp()
            added = _product(self.drop(weights, tile, *extras).to(v.dtype), dynamic_index(v, 0, tile.column))
            return [
                dynamic_update(sums, 0, i, dynamic_index(sums, 0, i) * rescale[..., None] + added),
                dynamic_update(row_sums, 0, i, dynamic_index(row_sums, 0, i) * rescale + weights.sum(-1)),
                dynamic_update(row_maxes, 0, i, row_max),
            ]

        q, k, v = self._split(query, 0), self._split(key, 1), self._split(value, 1)
        zeros = upcast(q).new_zeros(q.shape[:-1])
        start = [zeros.new_zeros(*zeros.shape, v.size(-1)), zeros, zeros - torch.inf]
        sums, row_sums, row_maxes = map(_join, self._loop(body, start, q, k, v))
        output = sums * torch.where(row_sums == 0, 0, 1 / row_sums)[..., None]
        return output.to(query.dtype), row_maxes + row_sums.log(), row_maxes

    def backward(
        self, inputs: Sequence[Tensor], logsumexp: Tensor, grad: Tensor, delta: Tensor, learned: Sequence[int] = ()
    ) -> list[Tensor]:
        """The gradients of the query, key and value, and of the `learned` extras.

        `delta` is the term that softmax's gradient subtracts in each row: the sum of the output times its gradient.
        """
        count = 3 + len(learned)

        def body(tile: Tile, *values: Tensor) -> list[Tensor]:
            sums, fixed, extras = values[:count], values[count : count + 6], values[count + 6 :]
            places = (tile.row, tile.column, tile.column, tile.row, tile.row, tile.row)
            q, k, v, logsumexp, grad, delta = (
                dynamic_index(x, 0, place) for x, place in zip(fixed, places, strict=True)
            )

            def scores_of(raw: Tensor, *varied: Tensor) -> Tensor:
                merged = dict(enumerate(extras)) | dict(zip(learned, varied, strict=True))
                return self.modify(raw, tile, *merged.values())

            sources = [_product(q, k.mT) * self.scale, *(extras[i] for i in learned)]
            weights = (scores_of(*sources) - _finite(logsumexp)[..., None]).exp()
            scores_grad = weights * (self.drop(_product(grad, v.mT), tile, *extras) - delta[..., None])
            raw_grad, *others = vjp(scores_of, sources, scores_grad)
            raw_grad, applied = (raw_grad * self.scale).to(q.dtype), self.drop(weights, tile, *extras).to(q.dtype)
            parts = _product(raw_grad, k), _shared_product(raw_grad, q, k), _shared_product(applied, grad, v)
            return [
                *(
                    dynamic_update(x, 0, i, dynamic_index(x, 0, i) + part)
                    for x, i, part in zip(sums, places, parts, strict=False)
                ),
                *(x + part for x, part in zip(sums[3:], others, strict=True)),
            ]

        split = [
            self._split(x, dim) for x, dim in zip((*inputs, logsumexp, grad, delta), (0, 1, 1, 0, 0, 0), strict=True)
        ]
        targets = [*split[:3], *(self.extras[i] for i in learned)]
        grads = self._loop(body, [torch.zeros_like(upcast(x)) for x in targets], *split)
        grads = [x.to(target.dtype) for x, target in zip(grads, targets, strict=True)]
        return [*map(_join, grads[:3]), *grads[3:]]


def _join(x: Tensor) -> Tensor:
    return x.movedim(0, 2).flatten(2, 3)


def _finite(row_max: Tensor) -> Tensor:
    """A row that is masked throughout gives zeros, not NaN."""
    return torch.where(row_max == -torch.inf, 0, row_max)


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32) if a.itemsize < 4 else torch.bmm(a, b)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Several heads of `a` may share one of `b`."""
    return _bmm(a.reshape(len(b) * b.size(1), -1, a.size(3)), b.flatten(0, 1)).view(*a.shape[:3], -1)


def _shared_product(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """Sums over the rows, and over the heads that share one of `like`."""
    a, b = (x.reshape(len(like) * like.size(1), -1, x.size(3)) for x in (a, b))
    return _bmm(a.mT, b).view(like.shape)
