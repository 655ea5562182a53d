"""The parts of SyncBatchNorm, between which it exchanges statistics. PyTorch has them for CUDA only."""

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, upcast


def _reduced_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return upcast(values).reshape(-1, *[1] * (x.dim() - 2))


@decomposes(aten.batch_norm_stats.default)
def statistics(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(upcast(x), _reduced_dims(x), correction=0)
    return mean, (variance + epsilon).rsqrt()


@decomposes(aten.batch_norm_gather_stats_with_counts.default)
def merge_statistics(
    _x: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    epsilon: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = upcast(counts).sum()
    shares = upcast(counts)[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (upcast(scales) ** -2 - epsilon + (means - mean).square())).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.copy_(upcast(running) * (1 - momentum) + latest * momentum)
    return mean, (variance + epsilon).rsqrt()


@decomposes(aten.batch_norm_elemt.default)
def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, _epsilon: float
) -> Tensor:
    y = (upcast(x) - _by_channel(mean, x)) * _by_channel(scale if weight is None else scale * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


@decomposes(aten.batch_norm_backward_reduce.default)
def gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *_wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plain, centered = (
        upcast(grad).sum(_reduced_dims(x)),
        (upcast(grad) * (upcast(x) - _by_channel(mean, x))).sum(_reduced_dims(x)),
    )
    dtype = (mean if weight is None else weight).dtype
    return plain, centered, (centered * scale).to(dtype), plain.to(dtype, copy=True)


@decomposes(aten.batch_norm_backward_elemt.default)
def input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    along_x = (upcast(x) - _by_channel(mean, x)) * _by_channel(centered * scale.square() / total, x)
    gain = _by_channel(scale if weight is None else scale * weight, x)
    return ((upcast(grad) - _by_channel(plain / total, x) - along_x) * gain).to(x.dtype)
