"""Causal attention of a ragged batch over a paged cache: JAX's Pallas kernel on a TPU, and elsewhere loops over pages.

A cache is over (page, place in the page, head, feature). Its heads alternate between keys and values.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu import _C
from torchtpu._decompositions.table import dynamic_index, fori_loop, iota, upcast
from torchtpu._kernels.lowering import Kernel, has_tested_jax, line_of, type_of
from torchtpu._locations.origins import Origin
from torchtpu._utils import environment

KEYS_IN_A_CHUNK = 64
ROWS_IN_A_TILE = 32

_KEYS_IN_A_BLOCK = 512  # Of the Pallas kernel.
_LANES = 128
_MASKED = -1e30  # Finite, so that a chunk with no visible key makes no NaN.


class Paging(NamedTuple):
    """Where a batch's tokens are, in int32. Padding tokens are at the start of page 0."""

    positions: Tensor  # Of each token, in its sequence.
    owners: Tensor  # The sequence of each token.
    slots: Tensor  # Its place in the cache, counted over all pages.
    pages: Tensor  # Of each sequence, in whole chunks.
    lengths: Tensor  # Of each sequence, with its new tokens.
    starts: Tensor  # The first token of each sequence, and then the end of the last.
    tiles: Tensor  # Tokens, over (tile, sequence, row). A tile that has too few repeats one.
    counts: Tensor  # Of the sequences and of the tiles.


def uses_pallas() -> bool:
    return bool(_C.targets_tpu()) and environment.flag("TORCH_TPU_KERNELS", True) and has_tested_jax()


def cell_shape(heads: int, width: int, dtype: torch.dtype) -> tuple[int, int]:
    """The last two sizes of a cache. The kernel needs them to fill a TPU's tiles."""
    if not uses_pallas():
        return 2 * heads, width
    in_a_word = 4 // dtype.itemsize
    words = next(n for n in itertools.count(2 * heads // in_a_word) if n in (1, 2, 4) or n % 8 == 0)
    return words * in_a_word, -(-width // _LANES) * _LANES


def _widened(x: Tensor, heads: int, width: int) -> Tensor:
    return x if x.shape[1:] == (heads, width) else F.pad(x, (0, width - x.size(2), 0, heads - x.size(1)))


def store(cache: Tensor, key: Tensor, value: Tensor, paging: Paging) -> None:
    cells = _widened(torch.stack([key, value], 2).flatten(1, 2), *cache.shape[2:])
    cache.index_put_((paging.slots // cache.size(1), paging.slots % cache.size(1)), cells)


@dataclass(frozen=True)
class Attention:
    key_heads: int
    scale: float
    window: int | None = None
    cap: float | None = None

    def __call__(self, query: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        """`query` is over (token, head, feature), and its keys and values have been stored."""
        return _traced(self, _C.targets_tpu())([query, cache, *paging])[0]

    def _pallas(self, _for_tpu: bool, query: Any, cache: Any, *rest: Any) -> list[Any]:
        from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

        paging: Any = Paging(*rest)
        places = paging.lengths, paging.pages, paging.starts, paging.counts[:1]
        blocks = {
            "num_kv_pages_per_block": min(max(_KEYS_IN_A_BLOCK // cache.shape[1], 1), paging.pages.shape[1]),
            "num_queries_per_block": min(ROWS_IN_A_TILE, len(query)),
        }
        options = {"sm_scale": self.scale, "sliding_window": self.window, "soft_cap": self.cap}
        return [ragged_paged_attention(query, cache, *places, vmem_limit_bytes=48 << 20, **options, **blocks)]

    def _within_the_window(self, paging: Paging, page_size: int) -> Paging:
        """Replaces the pages before the sliding window by page 0, which belongs to no sequence.

        The kernel multiplies them by 0, but another sequence may have reused them and left NaN there.
        """
        if not self.window:
            return paging
        first_seen = paging.lengths - paging.starts.diff() - (self.window - 1)
        ends = (iota(paging.pages.size(1), paging.pages).int() + 1) * page_size
        return paging._replace(pages=torch.where(ends <= first_seen[:, None], 0, paging.pages))

    def by_pallas(self, query: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        tokens, heads, width = query.shape
        widened = _widened(query, heads // self.key_heads * cache.size(2) // 2, cache.size(3))
        # The kernel takes float32 key heads four at a time, but a block of queries must have all heads or eight.
        is_doubled = cache.dtype == torch.float32 and heads == self.key_heads > 4
        widened = widened.repeat_interleave(2, 1) if is_doubled else widened
        tensors = [widened, cache, *self._within_the_window(paging, cache.size(1))]
        types = list(map(type_of, tensors))
        kernel = Kernel("paged attention", line_of(self._pallas), self._pallas, types, _of_a_list(self.by_loops))
        is_real = iota(tokens, query) < paging.starts[-1]
        (output,) = kernel(tensors)
        return torch.where(is_real[:, None, None], (output[:, ::2] if is_doubled else output)[:, :heads, :width], 0)

    def _add_chunk(
        self, chunk: Tensor, sums: Tensor, row_sums: Tensor, row_maxes: Tensor, *fixed: Tensor
    ) -> list[Tensor]:
        query, places, pages, cache = fixed
        keys, values = upcast(cache[dynamic_index(pages, 1, chunk)]).flatten(1, 2).unflatten(2, (-1, 2)).unbind(3)
        distance = places[..., None] - (chunk * keys.size(1) + iota(keys.size(1), keys))
        is_visible = (distance >= 0) & (distance < self.window) if self.window else distance >= 0
        scores = torch.einsum("srhgd,skhd->shrgk", query, keys)
        scores = (scores / self.cap).tanh() * self.cap if self.cap else scores
        scores = torch.where(is_visible[:, None, :, None], scores, _MASKED)
        row_max = torch.maximum(row_maxes, scores.amax(-1))
        weights, rescale = (scores - row_max[..., None]).exp(), (row_maxes - row_max).exp()
        # What another sequence has left in a page may be NaN.
        added = torch.einsum("shrgk,skhd->shrgd", weights, torch.where(is_visible.any(1)[..., None, None], values, 0))
        return [sums * rescale[..., None] + added, row_sums * rescale + weights.sum(-1), row_max]

    def _add_tile(self, i: Tensor, output: Tensor, query: Tensor, cache: Tensor, *rest: Tensor) -> list[Tensor]:
        paging = Paging(*rest)
        tokens, pages_in_a_chunk = dynamic_index(paging.tiles, 0, i), max(KEYS_IN_A_CHUNK // cache.size(1), 1)
        rows = (upcast(query[tokens]) * self.scale).unflatten(2, (cache.size(2) // 2, -1))
        pages = paging.pages[paging.owners[tokens[:, 0]]].unflatten(1, (-1, pages_in_a_chunk))
        places, zeros = paging.positions[tokens], torch.zeros_like(rows.transpose(1, 2)).contiguous()
        chunks = places.max() // (pages_in_a_chunk * cache.size(1)) + 1
        start = [zeros, zeros[..., 0], zeros[..., 0] + _MASKED]
        sums, row_sums, _ = fori_loop(chunks, self._add_chunk, start, [rows, places, pages, cache])
        return [
            output.index_put((tokens,), (sums / row_sums[..., None]).transpose(1, 2).flatten(2, 3).to(output.dtype))
        ]

    def by_loops(self, query: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        output = torch.zeros_like(query)
        if len(paging.tiles) == 1:
            return self._add_tile(paging.counts.new_zeros(()), output, query, cache, *paging)[0]
        return fori_loop(paging.counts[1], self._add_tile, [output], [query, cache, *paging])[0]


def _of_a_list(attend: Callable[[Tensor, Tensor, Paging], Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    return lambda tensors: [attend(tensors[0], tensors[1], Paging(*tensors[2:]))]


@functools.cache
def _traced(attention: Attention, _target: int) -> Callable[[list[Tensor]], list[Tensor]]:
    attend = _of_a_list(attention.by_pallas if uses_pallas() else attention.by_loops)

    def replay(tensors: list[Tensor]) -> list[Tensor]:
        _C.describe_next_ops(_C.user_line(), Origin(_C.user_line()).encode(), 0)  # So that reports name its ops.
        return attend(tensors)

    graph = _C.Graph(replay)
    return lambda tensors: graph.run(tensors) or attend(tensors)
