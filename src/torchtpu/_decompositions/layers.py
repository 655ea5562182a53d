"""Fused layers that PyTorch's modules call by name."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, implement, vjp

_KEY_PADDING_MASK = 1


@decomposes(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(x, w, b).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.mT / math.sqrt(q.size(-1))
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING_MASK else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average else weights) if need_weights else None


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    gain1: Tensor,
    shift1: Tensor,
    gain2: Tensor,
    shift2: Tensor,
    up: Tensor,
    up_bias: Tensor,
    down: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(h: Tensor) -> Tensor:
        return multi_head_attention(
            h, h, h, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed(h: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(h, up, up_bias)), down, down_bias)

    for block, gain, shift in ((attend, gain1, shift1), (feed, gain2, shift2)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), gain, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), (width,), gain, shift, epsilon)
    return x


# TransformerEncoder asks this before it packs a padded batch into a nested tensor, which the device does not have.
implement("_nested_tensor_from_mask_left_aligned", lambda _batch, _mask: False, "PrivateUse1")


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, direction: Tensor, gain: Tensor, _norms: Tensor, dim: int) -> tuple[Tensor, ...]:
    return vjp(lambda v, g: v * (g / torch.norm_except_dim(v, 2, dim)), [direction, gain], grad)


@decomposes(aten._weight_int8pack_mm.default)
def int8_weight_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (F.linear(x.float(), weight.float()) * scales).to(x.dtype)
