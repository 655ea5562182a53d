"""Reads a protocol buffer by the numbers of its fields."""

from collections import defaultdict
from collections.abc import Iterator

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
