"""`scaled_dot_product_attention` for long sequences, blockwise or by splash. Its C++ lowering calls back to here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._decompositions.table import fori_loop, iota, own, upcast
from torchtpu._kernels import blocks, splash
from torchtpu._kernels.blocks import BLOCK, Tile
from torchtpu._kernels.lowering import Kernel, has_tested_jax, line_of, type_of
from torchtpu._torch_compat import hidden_from_dynamo


class _Attention:
    """Its operands are q, k, v, the bias, the true lengths, the seed and the offset.

    A backward pass adds the output, its logsumexp and its gradient.
    """

    def __init__(self, is_backward: bool, dropout: float, causal: float, scale: float, has_short_block: float) -> None:
        self._is_backward, self._dropout, self._scale = is_backward, dropout, scale
        self._causal, self._has_short_block = bool(causal), bool(has_short_block)

    def _modify(self, scores: Tensor, tile: Tile, bias: Tensor, queries: Tensor, keys: Tensor, *_: Tensor) -> Tensor:
        is_visible = (tile.queries < queries)[:, None] & (tile.keys < keys)
        if self._causal:
            is_visible = is_visible & (tile.keys <= tile.queries[:, None])
        return torch.where(is_visible, scores + tile.of(bias).to(scores.dtype) if bias.dim() else scores, -torch.inf)

    def _drop(self, x: Tensor, tile: Tile, _bias: Tensor, queries: Tensor, keys: Tensor, *state: Tensor) -> Tensor:
        if not self._dropout:
            return x
        heads = iota(len(x) * x.size(1), x).view(len(x), -1, 1, 1)
        return own.dropped_at(x, (heads * queries + tile.queries[:, None]) * keys + tile.keys, *state, self._dropout)

    def by_blocks(self, operands: Sequence[Tensor]) -> list[Tensor]:
        q, k, v, bias = operands[:4]
        rows, columns = q.size(2) // BLOCK, k.size(2) // BLOCK
        active = q.new_ones(rows, columns, dtype=torch.bool)
        if bias.dim():
            bias = blocks.tiled(bias, rows, columns)
            active = active & (bias != -torch.inf).flatten(2).any(2)
        extras = [bias, *operands[4:8]]
        grid = blocks.Blocks(active.tril() if self._causal else active, self._scale, extras, self._modify, self._drop)
        if not self._is_backward:
            return list(grid.forward(q, k, v)[:2])
        output, logsumexp, grad = operands[8:]
        return grid.backward((q, k, v), logsumexp, grad, (upcast(output) * upcast(grad)).sum(-1))

    def suits_splash(self, q: Tensor, v: Tensor, bias: Tensor) -> bool:
        """It has no dropout, and multiplies float32 in one pass of bfloat16."""
        has_usual_heads = all(x.size(3) in (64, 128, 192, 256) for x in (q, v))
        has_one_mask = not bias.dim() or (bias.size(1) == 1 and bias.size(3) > 1)
        is_narrow = q.dtype == torch.bfloat16 or (q.dtype == torch.float32 and _C.precision_in_force() == 0)
        return bool(_C.targets_tpu()) and is_narrow and has_usual_heads and has_one_mask and not self._dropout

    def by_splash(self, operands: Sequence[Tensor]) -> list[Tensor]:
        q, k, v, bias, _, keys = operands[:6]
        visible = (iota(k.size(2), k) < keys) & ((bias == 0)[:, 0] if bias.dim() else True)
        tensors = [q, k, v, visible if bias.dim() else visible[None, None], *operands[8:]]
        function = splash.Splash(self._causal, self._scale, bias.dim() > 0 or self._has_short_block)
        name = "splash attention" + " (backward)" * self._is_backward
        return Kernel(name, line_of(function.__call__), function, list(map(type_of, tensors)))(tensors)

    def __call__(self, operands: list[Tensor]) -> list[Tensor]:
        q, k, v, bias = operands[:4]
        if not (self.suits_splash(q, v, bias) and has_tested_jax()):
            return self.by_blocks(operands)
        if not bias.dim():
            return self.by_splash(operands)
        # PyTorch has made a bias of a boolean mask by now, so only its values tell whether splash can take it.
        is_mask = ((bias == 0) | (bias == -torch.inf)).all()
        forward = [q.new_zeros(*q.shape[:3], v.size(3)), upcast(q).new_zeros(q.shape[:3])]
        results = [torch.zeros_like(x) for x in (q, k, v)] if self._is_backward else forward
        count = len(results)
        results = fori_loop(is_mask.long(), lambda _, *values: self.by_splash(values[count:]), results, operands)
        return fori_loop((~is_mask).long(), lambda _, *values: self.by_blocks(values[count:]), results, operands)


def _trace(name: str, settings: list[float], operands: list[Tensor]) -> list[Tensor]:
    return _Attention(name == "attention_backward", *settings)(operands)


def install() -> None:
    _C.set_kernel_builder(hidden_from_dynamo(_trace))
