"""`flex_attention` as a loop over the blocks that its mask leaves."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu._decompositions.table import iota, upcast
from torchtpu._kernels import blocks
from torchtpu._kernels.blocks import BLOCK, Tile
from torchtpu._torch_compat import flex_apply_mod, flex_has_blocks, flex_permute_strides

_LN_2 = math.log(2)  # PyTorch's op gives its logsumexp in base 2.
_PARTIAL, _FULL = 1, 2


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size - x.size(dim)))


def _kinds(counts: Tensor | None, columns: Tensor | None, width: int, kind: int) -> Tensor | int:
    """A block mask's lists of columns, as a table that holds `kind` at each."""
    if counts is None or columns is None:
        return 0
    listed = torch.where(iota(columns.size(-1), columns) < counts[..., None], columns.clamp(max=width), width)
    table = columns.new_zeros(*columns.shape[:-1], width + 1).scatter(-1, listed.long(), kind)[..., :width]
    return table.reshape((1,) * (4 - table.dim()) + table.shape)


class _Flex:
    """Each of our blocks covers a whole number of the block mask's, and is as near to `BLOCK` as that allows."""

    def __init__(
        self, q: Tensor, k: Tensor, score_mod: Any, mask: Any, scale: float, score_buffers: Any, mask_buffers: Any
    ) -> None:
        if len(k) not in (1, len(q)):
            raise RuntimeError(f"flex_attention(): expected keys for a batch of 1 or {len(q)}, got {len(k)}")
        self._batch, self._lengths = len(q), (q.size(2), k.size(2))
        self._score_mod, self._mask_mod = score_mod, mask[-1]
        self._buffers, self._count = [*score_buffers, *mask_buffers], len(score_buffers)
        has_table = flex_has_blocks(mask[-2])
        self._units = [
            min(unit, length) if has_table else 1 for unit, length in zip(mask[-3:-1], self._lengths, strict=True)
        ]
        units = [-(-length // unit) for length, unit in zip(self._lengths, self._units, strict=True)]
        widths = [min(max(BLOCK // unit, 1), count) for unit, count in zip(self._units, units, strict=True)]
        grid = [-(-count // width) for count, width in zip(units, widths, strict=True)]
        self._sizes = [count * width * unit for count, width, unit in zip(grid, widths, self._units, strict=True)]
        table: Any = q.new_full((1, 1, 1, 1), _PARTIAL, dtype=torch.int)
        if has_table:
            table = _kinds(mask[2], mask[3], units[1], _PARTIAL) | _kinds(mask[4], mask[5], units[1], _FULL)
            table = _padded(_padded(table, 2, grid[0] * widths[0]), 3, grid[1] * widths[1])
        table = blocks.tiled(table, *grid)
        active = table.flatten(2).any(2).expand(grid)
        extras = [*(x for x in self._buffers if isinstance(x, Tensor)), table]
        self.blocks = blocks.Blocks(active, scale, extras, self._modify, checks=True)

    def _modify(self, scores: Tensor, tile: Tile, *extras: Tensor) -> Tensor:
        tensors = iter(extras)
        buffers = [next(tensors) if isinstance(x, Tensor) else x for x in self._buffers]
        last = [length - 1 for length in self._lengths]
        indices = [iota(len(scores), scores), iota(scores.size(1), scores)]
        indices += [tile.queries.clamp(max=last[0]), tile.keys.clamp(max=last[1])]

        kinds = tile.of(extras[-1])
        for dim, unit in enumerate(self._units, 2):
            kinds = kinds.repeat_interleave(unit, dim) if kinds.size(dim) > 1 else kinds
        is_full, is_partial = kinds >= _FULL, kinds == _PARTIAL
        is_visible = is_full | (is_partial & flex_apply_mod(self._mask_mod, [], indices, buffers[self._count :]))
        is_visible = is_visible & (tile.queries <= last[0])[:, None] & (tile.keys <= last[1])
        modified = flex_apply_mod(self._score_mod, [scores], indices, buffers[: self._count])
        return torch.where(is_visible, modified.to(scores.dtype), -torch.inf)

    def rows(self, x: Tensor) -> Tensor:
        return _padded(x, 2, self._sizes[0])

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [
            self.rows(q),
            *(_padded(x.to(q.dtype), 2, self._sizes[1]).expand(self._batch, -1, -1, -1) for x in (k, v)),
        ]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    mask: Any,
    scale: float,
    _options: object,
    score_buffers: Any = (),
    mask_buffers: Any = (),
) -> tuple[Tensor, Tensor, Tensor]:
    flex = _Flex(q, k, score_mod, mask, scale, score_buffers, mask_buffers)
    output, logsumexp, row_max = (x[:, :, : q.size(2)] for x in flex.blocks.forward(*flex.inputs(q, k, v)))
    return flex_permute_strides(output, q.stride()), (logsumexp / _LN_2).contiguous(), (row_max / _LN_2).contiguous()


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    grad: Tensor | None,
    logsumexp_grad: Tensor | None,
    score_mod: Any,
    joint: Any,
    mask: Any,
    scale: float,
    _options: object,
    score_buffers: Any = (),
    mask_buffers: Any = (),
) -> tuple[Any, ...]:
    flex = _Flex(q, k, score_mod, mask, scale, score_buffers, mask_buffers)
    grad = torch.zeros_like(output) if grad is None else grad
    delta = (upcast(output) * upcast(grad)).sum(-1) - (0 if logsumexp_grad is None else logsumexp_grad / _LN_2)
    # PyTorch's joint graph gives the gradients of the score and the four positions, and then those of the buffers.
    wanted = [x is not None for x in joint.graph.output_node().args[0][5:]] if joint else [False] * len(score_buffers)
    of_tensors = [is_wanted for is_wanted, x in zip(wanted, score_buffers, strict=True) if isinstance(x, Tensor)]
    learned = [place for place, is_wanted in enumerate(of_tensors) if is_wanted]
    logsumexp, grad, delta = map(flex.rows, (logsumexp * _LN_2, grad, delta))
    grads = iter(flex.blocks.backward(flex.inputs(q, k, v), logsumexp, grad, delta, learned))
    ours = [next(grads)[:, :, : x.size(2)].sum_to_size(x.shape).to(x.dtype) for x in (q, k, v)]
    laid_out = [flex_permute_strides(each, x.stride()) for each, x in zip(ours, (q, k, v), strict=True)]
    return *laid_out, tuple(next(grads) if is_wanted else None for is_wanted in wanted)
