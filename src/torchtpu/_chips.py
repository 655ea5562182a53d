"""What is published about each generation of TPU, and Google Cloud's names for slices of them."""

import re
from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Generation:
    """The figures are for one device. That is a chip, except on v7, where a chip is two devices."""

    name: str
    kinds: tuple[str, ...]  # What libtpu calls it.
    pci_device: str
    topology: str  # The smallest that libtpu describes without a chip.
    cores_per_chip: int  # Google Cloud counts these in a slice's name.
    devices_per_chip: int
    most_chips: int
    hbm_bytes: int  # What libtpu lets programs use.
    hbm_bytes_per_second: float
    bf16_flops: float
    hertz: float
    matrix_unit: int


GENERATIONS = (
    Generation("v4", ("TPU v4",), "0x005e", "v4:2x2x1", 2, 1, 4096, int(30.75 * GIB), 1.23e12, 275e12, 1.05e9, 128),
    Generation(
        "v5e", ("TPU v5 lite", "TPU v5e"), "0x0063", "v5e:2x2", 1, 1, 256, int(15.75 * GIB), 0.82e12, 197e12, 1.5e9, 128
    ),
    Generation(
        "v5p", ("TPU v5", "TPU v5p"), "0x0062", "v5p:2x2x1", 2, 1, 8960, int(95.73 * GIB), 2.77e12, 459e12, 1.75e9, 128
    ),
    Generation(
        "v6e",
        ("TPU v6 lite", "TPU v6e"),
        "0x006f",
        "v6e:2x2",
        1,
        1,
        256,
        int(31.24 * GIB),
        1.64e12,
        918e12,
        1.75e9,
        256,
    ),
    Generation(
        "v7", ("TPU7x", "TPU7"), "0x0076", "tpu7x:2x2x1", 2, 2, 9216, int(94.74 * GIB), 3.69e12, 1153e12, 2.2e9, 256
    ),
)

_SPELLINGS = {"v5litepod": "v5e", "v5lite": "v5e", "trillium": "v6e", "tpu7x": "v7", "v7x": "v7", "ironwood": "v7"}


def generation_of(kind: str) -> Generation | None:
    return next((generation for generation in GENERATIONS if kind in generation.kinds), None)


@dataclass(frozen=True)
class Target:
    generation: Generation
    chips: int

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.cores_per_chip}"


def parse_target(name: str) -> Target:
    """A slice by Google Cloud's name, in which "v5e-8" is 8 chips and "v5p-8" is 4. A bare generation is one chip."""
    if not isinstance(name, str):
        raise TypeError(f'expected the name of a target, such as "v5e-8", got {name!r}')
    match = re.fullmatch(r"([a-z0-9]+)(?:-([0-9]{1,9}))?", name.strip().lower())
    generations = {generation.name: generation for generation in GENERATIONS}
    generation = generations.get(_SPELLINGS.get(match[1], match[1])) if match else None
    if not match or not generation:
        raise ValueError(
            f'expected a target such as "v5e-8", of the generations {", ".join(generations)}, got {name!r}'
        )
    cores = generation.cores_per_chip
    chips, odd = divmod(int(match[2] or cores), cores)
    if odd or not 1 <= chips <= generation.most_chips or (cores == 1 and chips & (chips - 1)):
        sizes = "a power of two" if cores == 1 else "an even number of cores, two for each chip,"
        raise ValueError(
            f"expected {sizes} up to {generation.most_chips * cores} after {generation.name}-, got {name!r}"
        )
    return Target(generation, chips)
