"""Fractional max pooling, and unpooling."""

import math

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, iota
from torchtpu._torch_compat import suggest_memory_format


@decomposes(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(x: Tensor, kernel: list[int], sizes: list[int], samples: Tensor) -> tuple[Tensor, Tensor]:
    count = len(kernel)
    planes = x.reshape(-1, x.shape[-count:].numel())
    # In two dimensions the samples come as (width, height), and in three as (time, height, width).
    offsets = (samples.flip(-1) if count == 2 else samples).reshape(-1, count)[: len(planes)]
    index = planes.new_zeros(len(planes), 1, 1, dtype=torch.long)
    for dim, (length, window, size) in enumerate(zip(x.shape[-count:], kernel, sizes, strict=True)):
        place, offset = iota(size, x), offsets[:, dim, None]
        stride = x.new_full((), (length - window) / max(size - 1, 1))
        starts = torch.where(
            place < size - 1, ((place + offset) * stride).long() - (offset * stride).long(), length - window
        )
        taps = starts[:, None, :, None, None] + iota(window, x)
        index = (index[:, :, None, :, None] * length + taps).flatten(3).flatten(1, 2)
    values, best = planes.gather(1, index.flatten(1)).view_as(index).max(2, keepdim=True)
    shape = (*x.shape[:-count], *sizes)
    return values.reshape(shape), index.gather(2, best).reshape(shape)


@decomposes(aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default)
def backward(grad: Tensor, x: Tensor, kernel: list[int], _sizes: list[int], indices: Tensor) -> Tensor:
    first = -len(kernel)
    return (
        x.new_zeros(x.shape).flatten(first).scatter_add(-1, indices.flatten(first), grad.flatten(first)).view(x.shape)
    )


@decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, indices: Tensor, sizes: list[int], *window: list[int]) -> Tensor:
    """PyTorch's decomposition lets an index out of range land in another plane."""
    count = 3 if window else 2
    name = f"max_unpool{count}d()"
    expect(indices.dtype == torch.long, f"{name}: expected int64 indices, got {indices.dtype}")
    expect(len(sizes) == count and min(sizes) >= 0, f"{name}: expected {count} output sizes, got {sizes}")
    is_batch = x.dim() - count in (1, 2) and 0 not in x.shape[1:]
    expect(is_batch and x.shape == indices.shape, f"{name}: got shapes {list(x.shape)} and {list(indices.shape)}")
    expect(all(len(part) == 3 for part in window), f"{name}: expected three strides and paddings, got {window}")
    expect(not window or min(window[0]) > 0, f"{name}: expected positive strides, got {window}")
    planes = x.new_zeros(*x.shape[:-count], math.prod(sizes))
    if planes.numel():
        planes = planes.scatter(-1, indices.flatten(-count), x.flatten(-count))
    layout = suggest_memory_format(x) if count == 2 else torch.contiguous_format
    return planes.view(*x.shape[:-count], *sizes).contiguous(memory_format=layout)
