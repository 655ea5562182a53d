"""What in a step wastes the hardware, with the line to change and an estimate of the gain."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torchtpu._locations import origins
from torchtpu._rehearsal.programs import Program
from torchtpu._targets import hardware

# Assumed, since the compiler knows nothing of the host: the time for which a round trip leaves the device idle.
_ROUND_TRIP_SECONDS = 0.0005
_LEAST_SHARE = 0.002
_MOST_OF_A_KIND = 5

_LOCATION = re.compile(r' loc\("([^"]*)"\)$')
_TYPES = re.compile(r"\} : \(tensor<((?:\d+x)*)(\w+)>, tensor<((?:\d+x)*)\w+>\)")
_DOT = re.compile(r"rhs_batching_dimensions = \[(.*?)\].*rhs_contracting_dimensions = \[(.*?)\]")
_KERNEL = re.compile(r"conv<\[.*?\]x\[(.*?)\]")

Key = tuple[str, origins.Origin]
Events = dict[tuple[str, str], float]  # How often in a step, by what happened and at which line.


@dataclass(frozen=True)
class Finding:
    kind: str
    key: Key
    text: str
    saving: float  # The share of the op's time.


@dataclass(frozen=True)
class Item:
    kind: str
    line: str
    text: str
    estimated_gain_seconds: float | None = None
    estimated_gain_share: float | None = None


def _matrix_widths(line: str, sizes: list[int]) -> tuple[int, int]:
    """The two sizes that lie along the matrix unit's sides."""
    if dot := _DOT.search(line):
        batch, summed = ([int(dim) for dim in re.findall(r"\d+", dims)] for dims in dot.groups())
        free = [size for dim, size in enumerate(sizes) if dim not in batch + summed]
        return math.prod(sizes[dim] for dim in summed), math.prod(free)
    roles = _KERNEL.findall(line)[0].split(", ")
    return math.prod(sizes) // sizes[roles.index("o")], sizes[roles.index("o")]


def _in_text(program: Program, unit: int | None) -> Iterator[Finding]:
    for line in program.stablehlo.splitlines():
        location = _LOCATION.search(line)
        if not location:
            continue
        key = origins.decode(location[1])
        if "xf64>" in line:
            yield Finding("float64", key, "float64 is emulated on a TPU; use float32", 0.9)
        types = _TYPES.search(line) if "stablehlo.dot_general" in line or "stablehlo.convolution" in line else None
        if not types:
            continue
        if "precision HIGHEST" in line and types[2] == "f32":
            remedy = 'use bfloat16 autocast, or torch.set_float32_matmul_precision("medium")'
            yield Finding(
                "precision", key, f"float32 products at the highest precision take six passes; {remedy}", 5 / 6
            )
        if not unit:
            continue
        widths = _matrix_widths(line, [int(size) for size in re.findall(r"\d+", types[3])])
        filled = {width: width / (-(-width // unit) * unit) for width in widths}
        if (worst := min(filled, key=filled.__getitem__)) and filled[worst] < 0.9:
            noun = "head size or sequence length" if "attention" in key[0] else "width"
            words = f"a {noun} of {worst} fills {filled[worst]:.0%} of the {unit}-wide matrix unit"
            yield Finding("matrix unit", key, f"{words}; use a multiple of {unit}", 1 - filled[worst])


def _in_compiled(program: Program) -> Iterator[Finding]:
    for item in program._compiled.instructions:
        size = math.prod(item.shape)
        if size >= 4096 and item.padded_size > 1.25 * size:
            words = f"a tensor of shape {list(item.shape)} is padded to {item.padded_size / size:.1f} times its size"
            remedy = "tiles are 8 by 128, so give it a dimension that is a multiple of 128"
            yield Finding("padding", (item.op, item.origin), f"{words}; {remedy}", 1 - size / item.padded_size)


def _round_trips(events: Events) -> Iterator[tuple[str, str, str, float]]:
    """The kind, the line, the words and the count of each."""
    for (event, line), count in events.items():
        if event == "read inside the step":
            words = "a read by the host cuts the step in two; read after optimizer.step(), or not at all"
            yield "host read", line, words, count
        elif not event.endswith("read"):
            yield "fallback", line, f"{event} runs on the CPU, and the device waits for it", count


def _without_gains(launches: dict[Program, float], events: Events) -> Iterator[Item]:
    """What holds on every generation. The most frequent round trips come first, and then the programs' order."""
    trips = sorted(_round_trips(events), key=lambda trip: -trip[3])
    texts = {(kind, line): words for kind, line, words, _ in trips}
    texts |= {(f.kind, f.key[1].line): f.text for program in launches for f in _in_text(program, unit=None)}
    return (Item(kind, line, words) for (kind, line), words in texts.items())


def _by_gain(launches: dict[Program, float], events: Events, generation: hardware.Generation) -> Iterator[Item]:
    gains: dict[tuple[str, str], float] = defaultdict(float)  # In seconds, by kind and line.
    candidates: dict[tuple[str, str], list[tuple[bool, float, str]]] = defaultdict(list)
    total = 0.0
    for program, count in launches.items():
        seconds: dict[Key, float] = defaultdict(float)
        for item in program._compiled.instructions:
            seconds[item.op, item.origin] += item.cycles * count / generation.hertz
        total += sum(seconds.values())
        findings = (*_in_text(program, generation.matrix_unit), *_in_compiled(program))
        # An op counts once for each kind, by its greatest saving.
        for found in {(f.kind, f.key): f for f in sorted(findings, key=lambda f: f.saving)}.values():
            entry, gain = (found.kind, found.key[1].line), seconds[found.key] * found.saving
            gains[entry] += gain
            candidates[entry].append((not found.key[1].is_backward, gain, found.text))
    texts = {entry: max(options)[2] for entry, options in candidates.items()}

    assumed = f"a round trip is assumed to cost {_ROUND_TRIP_SECONDS * 1e3:g} ms, and the transfer is not counted"
    for kind, line, words, count in _round_trips(events):
        gains[kind, line] += count * _ROUND_TRIP_SECONDS
        texts[kind, line] = f"{words} ({assumed})"

    for (kind, line), gain in sorted(gains.items(), key=lambda item: -item[1]):
        share = gain / (total + gain if kind in ("host read", "fallback") else total) if gain else 0
        if kind not in ("matrix unit", "padding") or share >= _LEAST_SHARE:
            yield Item(kind, line, texts[kind, line], gain, share)


def for_step(
    launches: dict[Program, float], events: Events, generation: hardware.Generation | None
) -> list[dict[str, Any]]:
    """Gains come from the cycles that libtpu estimates for `generation`. Without one, nothing is compiled."""
    items: list[Item] = []
    for item in _by_gain(launches, events, generation) if generation else _without_gains(launches, events):
        if item.line and sum(other.kind == item.kind for other in items) < _MOST_OF_A_KIND:
            items.append(item)
    return [asdict(item) for item in items]
