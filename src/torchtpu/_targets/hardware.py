"""What is published about each generation of TPU, and Google Cloud's names for slices of them."""

import math
import re
from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Generation:
    """The figures are for one device. That is a chip, except on v7, where a chip is two devices."""

    name: str
    kinds: tuple[str, ...]  # What libtpu calls it.
    pci_device: str
    topology_name: str  # What libtpu calls its topologies.
    axes: int  # Of the grid that a slice's chips form.
    cores_per_chip: int  # Google Cloud counts these in a slice's name.
    devices_per_chip: int
    most_chips: int
    hbm_bytes: int  # What libtpu lets programs use.
    hbm_bytes_per_second: float
    bf16_flops: float
    hertz: float
    matrix_unit: int
    link_bytes_per_second: float  # What a device can send over all its links together.


# fmt: off
GENERATIONS = (
    Generation("v4", ("TPU v4",), "0x005e", "v4", 3, 2, 1, 4096,
               int(30.75 * GIB), 1.23e12, 275e12, 1.05e9, 128, 300e9),
    Generation("v5e", ("TPU v5 lite", "TPU v5e"), "0x0063", "v5e", 2, 1, 1, 256,
               int(15.75 * GIB), 0.82e12, 197e12, 1.5e9, 128, 200e9),
    Generation("v5p", ("TPU v5", "TPU v5p"), "0x0062", "v5p", 3, 2, 1, 8960,
               int(95.73 * GIB), 2.77e12, 459e12, 1.75e9, 128, 600e9),
    Generation("v6e", ("TPU v6 lite", "TPU v6e"), "0x006f", "v6e", 2, 1, 1, 256,
               int(31.24 * GIB), 1.64e12, 918e12, 1.75e9, 256, 400e9),
    Generation("v7", ("TPU7x", "TPU7"), "0x0076", "tpu7x", 3, 2, 2, 9216,
               int(94.74 * GIB), 3.69e12, 1153e12, 2.2e9, 256, 300e9),
)
# fmt: on


@dataclass(frozen=True)
class Datasheet:
    """The nominal figures of a whole chip, as Google's torch_tpu gives them. Those of a v4 are JAX's."""

    hbm_bytes: int
    bf16_flops: int
    sparse_cores_per_device: int = 0
    sparse_core_lanes: int | None = None


DATASHEETS = {
    "v4": Datasheet(32 * GIB, 275 * 10**12),
    "v5e": Datasheet(16 * GIB, 197 * 10**12),
    "v5p": Datasheet(95 * GIB, 459 * 10**12, 4, 8),
    "v6e": Datasheet(32 * GIB, 918 * 10**12, 2, 8),
    "v7": Datasheet(192 * GIB, 2307 * 10**12, 2, 16),
    "v8i": Datasheet(309 * 10**9, 1101 * 10**12, 1, 16),
    "v8t": Datasheet(231 * 10**9, 9961 * 10**11, 2, 16),
}
# What libtpu calls the chips of which no more than that is published.
NEWER_KINDS = {"TPU8i": "v8i", "TPU8t": "v8t"}

_CUBE = 64  # Larger three-dimensional slices are made of cubes of this many chips.

_ALIASES = {"v5litepod": "v5e", "v5lite": "v5e", "trillium": "v6e", "tpu7x": "v7", "v7x": "v7", "ironwood": "v7"}


def generation_of(kind: str) -> Generation | None:
    return next((generation for generation in GENERATIONS if kind in generation.kinds), None)


def smallest_grid(axes: int, chips: int) -> tuple[int, ...]:
    """That of the smallest slice that holds so many chips, as close to a cube as Google Cloud offers."""
    if axes == 3 and chips > _CUBE // 2:
        cubes = -(-chips // _CUBE)
        sides = [side for side in range(1, cubes + 1) if cubes % side == 0]
        boxes = [sorted((a, b, cubes // a // b)) for a in sides for b in sides if cubes // a % b == 0]
        return tuple(4 * side for side in min(boxes, key=sum))
    doublings = (chips - 1).bit_length()
    grid = [2 ** ((doublings + axis) // axes) for axis in range(axes)]
    return tuple(sorted(grid, reverse=chips <= 4))


def device_of(rank: int, width: int, devices_per_chip: int) -> int:
    """Ranks go host by host, and a host's chips are a square of four. libtpu numbers along the whole grid."""
    chip, core = divmod(rank, devices_per_chip)
    band, host, row, column = chip // (2 * width), chip % (2 * width) // 4, chip % 4 // 2, chip % 2
    return ((2 * band + row) * width + 2 * host + column) * devices_per_chip + core


@dataclass(frozen=True)
class Slice:
    """Some chips of one generation that are wired together."""

    generation: Generation
    chips: int

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.cores_per_chip}"

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def devices_per_host(self) -> int:
        is_one_host = self.generation.axes == 2 and self.chips <= 8
        return self.devices if is_one_host else min(self.chips, 4) * self.generation.devices_per_chip

    @property
    def shape(self) -> tuple[int, ...]:
        return smallest_grid(self.generation.axes, self.chips)

    def device_of(self, rank: int) -> int:
        return device_of(rank, max(self.shape[0], 2), self.generation.devices_per_chip)

    @property
    def shape_chips(self) -> int:
        return math.prod(self.shape)

    @property
    def wraps_around(self) -> bool:
        """Whether its links form rings, which carry twice as much as lines do."""
        return self.shape_chips >= (_CUBE if self.generation.axes == 3 else self.generation.most_chips)


def parse_target(name: str, or_else: str = "") -> Slice:
    """A slice by Google Cloud's name, in which "v5e-8" is 8 chips and "v5p-8" is 4. A bare generation is one chip.

    `or_else` is another name that the caller takes, for the error to offer.
    """
    if not isinstance(name, str):
        raise TypeError(f'expected the name of a target, such as "v5e-8", got {name!r}')
    match = re.fullmatch(r"([a-z0-9]+)(?:-([0-9]{1,9}))?", name.strip().lower())
    generations = {generation.name: generation for generation in GENERATIONS}
    generation = generations.get(_ALIASES.get(match[1], match[1])) if match else None
    if not match or not generation:
        known = ", ".join(generations) + (f', or "{or_else}"' if or_else else "")
        raise ValueError(f'expected a target such as "v5e-8", of the generations {known}, got {name!r}')
    cores = generation.cores_per_chip
    chips, odd = divmod(int(match[2] or cores), cores)
    if odd or not 1 <= chips <= generation.most_chips or (cores == 1 and chips & (chips - 1)):
        sizes = "a power of two" if cores == 1 else "an even number of cores, two for each chip,"
        raise ValueError(
            f"expected {sizes} up to {generation.most_chips * cores} after {generation.name}-, got {name!r}"
        )
    return Slice(generation, chips)
