"""Reads costs out of libtpu's optimized program, which is a protocol buffer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torchtpu import _origins

# The compiler gives no estimate for these, nor for what they call.
_UNCOSTED = {"while", "conditional", "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}

Field = int | memoryview


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        if at == len(data):
            break
        number |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return number, at
    raise ValueError("expected a protocol buffer, got a number that does not end")


class Message:
    def __init__(self, data: bytes | memoryview) -> None:
        self._fields: dict[int, list[Field]] = defaultdict(list)
        view, at = memoryview(data), 0
        while at < len(view):
            tag, at = _varint(view, at)
            size = {1: 8, 5: 4}.get(tag & 7, 0)
            if not size:
                size, at = _varint(view, at)
            if tag & 7 == 0:
                self._fields[tag >> 3].append(size)
                continue
            if tag & 7 not in (1, 2, 5) or at + size > len(view):
                raise ValueError("expected a protocol buffer, got a field of no known kind or length")
            self._fields[tag >> 3].append(view[at : at + size])
            at += size

    def messages(self, field: int) -> list["Message"]:
        return [Message(item) for item in self._fields[field] if not isinstance(item, int)]

    def message(self, field: int) -> "Message":
        return next(iter(self.messages(field)), Message(b""))

    def text(self, field: int) -> str:
        return "".join(str(item, "utf-8", "replace") for item in self._fields[field] if not isinstance(item, int))

    def numbers(self, field: int) -> Iterator[int]:
        for item in self._fields[field]:
            if isinstance(item, int):
                yield item
                continue
            at = 0
            while at < len(item):
                number, at = _varint(item, at)
                yield number


@dataclass(frozen=True)
class Instruction:
    op: str
    origin: _origins.Origin
    cycles: int
    is_uncosted: bool
    shape: tuple[int, ...]  # Of its largest result,
    padded_size: int  # and the elements that its tiles take.


def _padded_size(shape: Message) -> int:
    sizes, layout = list(shape.numbers(3)), shape.message(5)
    minor_first = [sizes[dim] for dim in layout.numbers(1)] or sizes
    for dim, tile in enumerate(reversed(list(layout.message(6).numbers(1))[-len(sizes) :] if sizes else [])):
        minor_first[dim] = -(-minor_first[dim] // tile) * tile
    return math.prod(minor_first)


def instructions(optimized_program: bytes) -> list[Instruction]:
    """Those of the entry computation that take time, in the order in which they run."""
    module = Message(optimized_program).message(1)
    entry = next(c for c in module.messages(3) if list(c.numbers(5)) == list(module.numbers(6)))
    found = []
    for instruction in entry.messages(2):
        estimate = re.search(r'"estimated_cycles":"(\d+)"', instruction.text(43))
        is_uncosted = instruction.text(2) in _UNCOSTED or instruction.text(28) == "tpu_custom_call"
        if estimate or is_uncosted:
            op, origin = _origins.decode(instruction.message(7).text(2))
            shape = max(instruction.message(3).messages(4) or [instruction.message(3)], key=_padded_size)
            cycles = int(estimate[1]) if estimate else 0
            sizes = tuple(shape.numbers(3))
            found.append(
                Instruction(op or instruction.text(2), origin, cycles, is_uncosted, sizes, _padded_size(shape))
            )
    return found
