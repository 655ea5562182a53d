"""Lays a mesh of ranks onto a grid of chips, so that each of the mesh's axes runs along the chips' links."""

import functools
import itertools
import math

import torch

from torchtpu._targets import hardware

Shape = tuple[int, ...]


def _choices(left: Shape, size: int) -> list[Shape]:
    """Each way to take `size` devices as a box, whose sides divide those that are `left`."""
    divisors = ([n for n in range(1, side + 1) if side % n == 0] for side in left)
    return [box for box in itertools.product(*divisors) if math.prod(box) == size]


@functools.cache
def _boxes(left: Shape, sizes: Shape) -> tuple[int, tuple[Shape, ...]]:
    """A box for each of `sizes`, the busiest axis first, and how often they split a side of the grid.

    Of the choices with the fewest splits, an axis gets the one within a chip, then the one with links in the most
    directions, and then the one whose ranks are closest.
    """
    if not sizes:
        return 0, ()
    ranked = []
    for box in _choices(left, sizes[0]):
        rest = tuple(side // n for side, n in zip(left, box, strict=True))
        splits, others = _boxes(rest, sizes[1:])
        splits += sum(n > 1 and other > 1 for n, other in zip(box, rest, strict=True))
        ranked.append((splits, -box[-1], box.count(1), sum(box), box, others))
    splits, *_, box, others = min(ranked)
    return splits, (box, *others)


def ranks_by_place(grid: Shape, devices_per_chip: int) -> torch.Tensor:
    """The rank at each z, y, x and device of a chip."""
    count = math.prod(grid) * devices_per_chip
    # Chips that do not form squares are on one host, and in order.
    is_in_squares = grid[0] % 2 == 0 and grid[1] % 2 == 0
    devices = [hardware.device_of(rank, grid[0], devices_per_chip) if is_in_squares else rank for rank in range(count)]
    return torch.tensor(devices, device="cpu").argsort().view(*reversed(grid), devices_per_chip)


def arrange(grid: Shape, devices_per_chip: int, shape: Shape) -> torch.Tensor:
    """The ranks as a mesh of `shape`, whose last axis is the busiest."""
    ranks = ranks_by_place(grid, devices_per_chip)
    boxes = _boxes(tuple(ranks.shape), shape[::-1])[1][::-1]
    # Each side of the grid becomes a dimension for each axis of the mesh, and those of one axis are then joined.
    sides, axes = ranks.dim(), len(shape)
    ranks = ranks.view([box[side] for side in range(sides) for box in boxes])
    mesh = ranks.permute([side * axes + axis for axis in range(axes) for side in range(sides)]).reshape(shape)
    # A process group sorts its ranks. In any other order, DTensor would join their shards wrongly.
    for axis in range(axes):
        mesh = mesh.sort(axis).values
    return mesh.contiguous()
