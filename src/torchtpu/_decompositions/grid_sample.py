"""Grid sampling in two and three dimensions."""

import itertools
import math

import torch
from torch import Tensor

from torchtpu._decompositions.table import aten, decomposes, expect, upcast, vjp

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(place: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Brings a coordinate outside the input back in. On the border its gradient is 0, as on the CPU."""
    if padding == _ZEROS:
        return place
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        folded = torch.where(place < low, low - place, place - low) % (2 * span)
        place = low + torch.where(folded < span, folded, 2 * span - folded)
    return torch.where(place > 0, torch.where(place < size - 1, place, size - 1), 0)


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    a = -0.75
    if is_near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _taps(unit: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The positions that one coordinate reads, and their weights."""
    place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
    if mode != _CUBIC:
        place = _padded(place, size, padding, align_corners)
    base = place.detach().floor()
    t = place - base
    if mode == _NEAREST:
        return [(place.detach().round(), torch.ones_like(place))]
    if mode == _LINEAR:
        return [(base, 1 - t), (base + 1, t)]
    weights = _cubic(t + 1, False), _cubic(t, True), _cubic(1 - t, True), _cubic(2 - t, False)
    return [(_padded(base + i - 1, size, padding, align_corners), weight) for i, weight in enumerate(weights)]


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes = x.shape[2:]
    fits = grid.dim() == x.dim() and len(grid) == len(x) and grid.size(-1) == len(sizes) and 0 not in sizes
    expect(fits, f"grid_sample(): expected a grid that matches the input, got shapes {grid.shape} and {x.shape}")
    expect(x.is_floating_point(), f"grid_sample(): expected a floating-point input, got {x.dtype}", NotImplementedError)
    expect(x.dtype == grid.dtype, f"grid_sample(): expected tensors of one dtype, got {x.dtype} and {grid.dtype}")
    expect(mode != _CUBIC or len(sizes) == 2, "grid_sample(): bicubic interpolation only supports 4-d input")

    pixels = upcast(x).flatten(2).mT
    points = upcast(grid).flatten(1, -2)
    batch = torch.arange(len(x), device=x.device)[:, None]
    axes = [_taps(points[..., -1 - dim], size, mode, padding, align_corners) for dim, size in enumerate(sizes)]
    total = pixels.new_zeros(())
    for corner in itertools.product(*axes):
        index, inside = torch.zeros_like(batch), torch.ones_like(batch, dtype=torch.bool)
        for (place, _), size in zip(corner, sizes, strict=True):
            index, inside = index * size + place.long(), inside & (place >= 0) & (place < size)
        weight = torch.where(inside, math.prod(weight for _, weight in corner), 0)
        total = total + torch.where(inside[..., None], pixels[batch, index * inside], 0) * weight[..., None]
    return total.mT.reshape(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype).contiguous()


@decomposes(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: list[bool]
) -> tuple[Tensor | None, Tensor]:
    x_grad, grid_grad = vjp(lambda a, b: grid_sample(a, b, mode, padding, align_corners), [x, grid], grad)
    return x_grad.contiguous() if wanted[0] else None, grid_grad.contiguous()
