"""Lays out what the scheduler asks for as passes of a few fixed shapes, so that a warm server never compiles."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpu._kernels import paged


@dataclass
class Request:
    tokens: list[int]
    prompt_length: int
    pages: list[int]
    computed: int
    params: Any  # vLLM's SamplingParams.
    draws: random.Random


class Piece(NamedTuple):
    """The tokens of a request that one pass computes."""

    name: str
    request: Request
    start: int
    end: int


class Shape(NamedTuple):
    tokens: int
    sequences: int
    decodes: bool  # Each sequence has one token.

    def holds(self, pieces: list[Piece]) -> bool:
        tokens = sum(piece.end - piece.start for piece in pieces)
        return tokens <= self.tokens and len(pieces) <= self.sequences and (tokens == len(pieces) or not self.decodes)


def _doubling(least: int, most: int) -> list[int]:
    return [*(1 << n for n in range(least.bit_length() - 1, (most - 1).bit_length())), most]


def shapes_for(most_tokens: int, most_sequences: int, on_tpu: bool) -> list[Shape]:
    """The cheapest first. On a TPU, fewer rows than a tile has cost no less."""
    tokens, sequences = min(most_tokens, 2048 if on_tpu else 256), min(most_sequences, 256 if on_tpu else 32)
    decodes = [Shape(count, count, True) for count in _doubling(16 if on_tpu else 1, sequences)]
    return decodes + [Shape(count, min(count, sequences), False) for count in _doubling(32, tokens)]


def split(pieces: list[Piece], largest: Shape) -> Iterator[list[Piece]]:
    """The order is kept, since a request may read a prefix that an earlier one computes in the same step."""
    batch: list[Piece] = []
    room = largest.tokens
    for piece in pieces:
        start = piece.start
        while start < piece.end:
            if not room or len(batch) == largest.sequences:
                yield batch
                batch, room = [], largest.tokens
            end = min(piece.end, start + room)
            batch.append(piece._replace(start=start, end=end))
            start, room = end, room - (end - start)
    if batch:
        yield batch


def lay_out(pieces: list[Piece], shape: Shape, page_size: int, longest: int) -> tuple[Tensor, Tensor, paged.Paging]:
    """The ids, each sequence's last token, and the paging. All are on the host."""
    # The Pallas kernel starts to fetch the first sequence's pages in any case, and waits only if there is a sequence.
    pieces = pieces or [Piece("", Request([0], 1, [0], 0, None, random.Random(0)), 0, 1)]
    pages_in_a_chunk, rows = max(paged.KEYS_IN_A_CHUNK // page_size, 1), paged.ROWS_IN_A_TILE
    chunks = -(-longest // (pages_in_a_chunk * page_size))
    ids, positions, owners, slots = np.zeros((4, shape.tokens), np.int32)
    pages = np.zeros((shape.sequences, chunks * pages_in_a_chunk), np.int32)
    lengths, starts = np.zeros(shape.sequences, np.int32), np.zeros(shape.sequences + 1, np.int32)
    tiles, count = np.zeros((shape.tokens // rows + shape.sequences, 1, rows), np.int32), 0
    for owner, (_, request, start, end) in enumerate(pieces):
        first, places = starts[owner], np.arange(start, end)
        last = starts[owner + 1 :] = first + end - start
        pages[owner, : len(request.pages)], lengths[owner] = request.pages, end
        ids[first:last], positions[first:last], owners[first:last] = request.tokens[start:end], places, owner
        slots[first:last] = pages[owner, places // page_size] * page_size + places % page_size
        for row in range(first, last, rows):
            tiles[count], count = np.minimum(np.arange(row, row + rows), last - 1), count + 1
    if shape.decodes:
        tiles = np.arange(shape.tokens, dtype=np.int32).reshape(1, -1, 1)
    paging = positions, owners, slots, pages, lengths, starts, tiles, np.array([len(pieces), count], np.int32)
    lasts = np.maximum(starts[1:] - 1, 0)
    return torch.from_numpy(ids), torch.from_numpy(lasts), paged.Paging(*map(torch.from_numpy, paging))
