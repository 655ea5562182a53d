"""The parts of the vLLM plugin that need no vLLM: batches, paged attention and sampling."""

import random

import pytest
import torch
import torch.nn.functional as F
from chipless import recording_for
from helpers import assert_close, on

from torchtpu._kernels import paged
from torchtpu.integrations.vllm import batches, sampling
from torchtpu.integrations.vllm.batches import Piece, Request, Shape

PAGE, LONGEST = 16, 320


def attend_in_passes(attention, sequences, passes, dtype):
    """Each pass has a shape, and the end of each sequence's new tokens. Gives each sequence's outputs."""
    pages = (torch.randperm(len(sequences) * LONGEST // PAGE) + 1).view(len(sequences), -1).tolist()
    requests = [Request([0] * LONGEST, 0, own, 0, None, None) for own in pages]
    cell = paged.cell_shape(attention.key_heads, sequences[0].size(2), dtype)
    cache = torch.full((len(pages) * len(pages[0]) + 1, PAGE, *cell), torch.nan, dtype=dtype).to("tpu")
    outputs = [[] for _ in sequences]
    for shape, ends in passes:
        pieces = [Piece("", x, x.computed, end) for x, end in zip(requests, ends, strict=True)]
        _, _, paging = on("tpu", batches.lay_out(pieces, shape, PAGE, LONGEST))
        rows = torch.cat([x[piece.start : piece.end] for x, piece in zip(sequences, pieces, strict=True)])
        query, key, value = F.pad(rows, (0, 0, 0, 0, 0, shape.tokens - len(rows))).to("tpu", dtype).split([6, 3, 3], 1)
        paged.store(cache, key, value, paging)
        parts = attention(query, cache, paging).cpu()[: len(rows)].split([x.end - x.start for x in pieces])
        for output, part, piece in zip(outputs, parts, pieces, strict=True):
            output.append(part)
            piece.request.computed = piece.end
    return [torch.cat(parts).float() for parts in outputs]


def exactly(attention, x):
    query, key, value = x.transpose(0, 1).split([6, 3, 3])
    scores = query @ key.repeat_interleave(2, 0).mT * attention.scale
    scores = (scores / attention.cap).tanh() * attention.cap if attention.cap else scores
    is_visible = torch.ones(len(x), len(x)).tril().triu(1 - (attention.window or len(x))).bool()
    return (scores.masked_fill(~is_visible, -torch.inf).softmax(2) @ value.repeat_interleave(2, 0)).transpose(0, 1)


PASSES = [
    (Shape(256, 4, False), (200, 1, 40)),
    (Shape(256, 4, False), (290, 2, 170)),
    (Shape(4, 4, True), (291, 3, 171)),
]


@pytest.mark.parametrize("attention", [paged.Attention(3, 0.3), paged.Attention(3, 0.3, 50, 2.0)], ids=["plain", "odd"])
def test_paged_attention_is_attention_whatever_the_free_pages_hold(attention):
    sequences = [torch.randn(length, 12, 16) for length in PASSES[-1][1]]
    assert_close(
        attend_in_passes(attention, sequences, PASSES, torch.float32), [exactly(attention, x) for x in sequences]
    )


@pytest.mark.long
def test_a_rehearsal_of_the_pallas_kernel_gives_the_same():
    attention = paged.Attention(3, 0.3, 50, 2.0)
    sequences = [torch.randn(length, 12, 16).bfloat16().float() for length in PASSES[-1][1]]
    with recording_for("v6e", run=True) as observer:
        actual = attend_in_passes(attention, sequences, PASSES, torch.bfloat16)
    assert any("tpu_custom_call" in program.text for program in observer.programs)
    assert_close(actual, [exactly(attention, x) for x in sequences], rtol=0.01, atol=0.02)


@pytest.mark.libtpu
@pytest.mark.long
def test_the_pallas_kernel_compiles_for_a_v6e():
    sequences = [torch.randn(length, 12, 16) for length in PASSES[-1][1]]
    with torch.tpu.rehearse("v6e", run=True) as report:
        attend_in_passes(paged.Attention(3, 0.3, 50, 2.0), sequences, PASSES, torch.bfloat16)
    assert {kernel["kernel"] for kernel in report.kernels} == {"paged attention"}


@pytest.mark.parametrize("on_tpu", [False, True])
def test_any_step_splits_in_order_into_passes_of_the_warmed_shapes(on_tpu):
    draws = random.Random(0)
    for _ in range(200):
        sequences = draws.randint(1, 300)
        shapes = batches.shapes_for(sequences + draws.choice([0, 5, 3000]), sequences, on_tpu)
        ends = [draws.choice([1, 1, draws.randint(1, 700)]) for _ in range(draws.randint(1, 40))]
        passes = list(batches.split([Piece(str(i), None, 0, end) for i, end in enumerate(ends)], shapes[-1]))
        assert all(any(shape.holds(batch) for shape in shapes) for batch in passes)
        computed = [(int(x.name), token) for batch in passes for x in batch for token in range(x.start, x.end)]
        assert computed == [(i, token) for i, end in enumerate(ends) for token in range(end)]


@pytest.mark.parametrize("device", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ((0, 0, 1, 0), [0, 1, 0, 0]),
        ((1, 0, 1, 0), [1, 5, 3, 1]),
        ((0.5, 0, 1, 0), [1, 25, 9, 1]),
        ((1, 2, 1, 0), [0, 5, 3, 0]),
        ((1, 9, 0.75, 0), [0, 5, 3, 0]),
        ((1, 2, 0.6, 0), [0, 1, 0, 0]),
        ((1, 0, 1, 0.5), [0, 5, 3, 0]),
    ],
)
def test_evenly_spread_chances_draw_each_token_by_its_odds(device, settings, odds):
    chances = (torch.arange(720) + 0.5) / 720
    rows = torch.cat([torch.tensor(settings).expand(720, 4), chances[:, None]], 1)
    drawn = sampling.sample(torch.tensor([1.0, 5, 3, 1]).log().repeat(720, 1).to(device), rows.to(device))
    assert drawn.cpu().bincount(minlength=4).tolist() == [720 * share // sum(odds) for share in odds]
