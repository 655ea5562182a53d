"""Pairwise distances."""

import math

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, iota


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, dim=-1)


def _distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distance: Tensor) -> Tensor:
    """The gradient of `a`. For p = inf, each of several tied maxima gets the whole gradient, where a norm splits it."""
    difference, distance = a[..., :, None, :] - b[..., None, :, :], distance[..., None]
    if p == 1:
        slope = torch.where(difference.isnan(), difference, difference.sign())
    elif p == math.inf:
        slope = difference.sign() * (1 - (difference.abs() - distance).abs().ceil().clamp(max=1))
    else:
        ratio = difference / distance
        slope = ratio if p == 2 else ratio.sign() * ratio.abs() ** (p - 1)
        slope = torch.where((distance == 0) | ((difference == 0) & (p < 1)), 0, slope)
    return (grad[..., None] * slope).sum(-2).contiguous()


def _expect_points(name: str, p: float, *points: Tensor) -> None:
    expect(p >= 0, f"{name}(): expected p >= 0, got {p}")
    fit = all(x.dim() >= 2 and x.is_floating_point() and x.size(-1) == points[0].size(-1) for x in points)
    expect(fit, f"{name}(): expected floating-point matrices with equally many columns")


@decomposes(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, p: float, _compute_mode: int | None) -> Tensor:
    _expect_points("cdist", p, a, b)
    return _distances(a, b, p if a.size(-1) else 1).contiguous()


@decomposes(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distance: Tensor) -> Tensor:
    a = a.expand(*grad.shape[:-2], *a.shape[-2:])
    if p == 0 or a.numel() == 0:
        return a.new_zeros(a.shape)
    return _distances_backward(grad, a, b, p, distance)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float) -> Tensor:
    _expect_points("pdist", p, x)
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _distances(x, x, p if x.size(-1) else 1)[first, second]


@decomposes(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distance: Tensor) -> Tensor:
    if p == 0 or x.numel() == 0 or len(x) == 1:
        return torch.zeros_like(x)
    # Each point against every other: row i lists them without i itself.
    rows, others = iota(len(x), x)[:, None], iota(len(x) - 1, x)
    others = others + (others >= rows)
    first, second = torch.minimum(rows, others), torch.maximum(rows, others)
    pair = (first * (2 * len(x) - first - 3) >> 1) + second - 1
    return _distances_backward(grad[pair][:, None], x[:, None], x[others], p, distance[pair][:, None])[:, 0]
