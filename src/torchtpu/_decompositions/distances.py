"""Pairwise distances."""

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, pull_back


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, dim=-1)


def _expect_points(name: str, p: float, *points: Tensor) -> None:
    expect(p >= 0, f"{name}(): expected p >= 0, got {p}")
    fit = all(x.dim() >= 2 and x.is_floating_point() and x.size(-1) == points[0].size(-1) for x in points)
    expect(fit, f"{name}(): expected floating-point matrices with equally many columns")


@decomposes(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, p: float, _compute_mode: int | None) -> Tensor:
    _expect_points("cdist", p, a, b)
    return _distances(a, b, p if a.size(-1) else 1).contiguous()


@decomposes(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, _distance: Tensor) -> Tensor:
    a = a.expand(*grad.shape[:-2], *a.shape[-2:])
    if p == 0 or a.numel() == 0:
        return a.new_zeros(a.shape)
    return pull_back(lambda x: _distances(x, b, p), [a], grad)[0].contiguous()


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float) -> Tensor:
    _expect_points("pdist", p, x)
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _distances(x, x, p if x.size(-1) else 1)[first, second]


@decomposes(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, x: Tensor, p: float, _distance: Tensor) -> Tensor:
    if p == 0 or x.numel() == 0:
        return torch.zeros_like(x)
    return pull_back(lambda points: pdist(points, p), [x], grad)[0].contiguous()
