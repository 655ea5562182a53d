"""Attention over long sequences: blockwise, by splash, and `flex_attention`."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from chipless import recording_for
from helpers import assert_close, counting, on
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torchtpu import _C

GIB = 1 << 30


def operands(queries, keys, width=16, heads=(2, 2), batch=1, dtype=torch.float32):
    shapes = [(batch, heads[0], queries, width), *[(batch, heads[1], keys, width)] * 2]
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def with_gradients(attend, *leaves, **options):
    result = attend(*leaves[:3], **options)
    return result.detach(), *torch.autograd.grad(result.float().sin().sum(), leaves)


def sdpa(device, leaves, **options):
    return with_gradients(F.scaled_dot_product_attention, *on(device, leaves), **on(device, options))


def blank_row(queries, keys):
    mask = torch.rand(queries, keys) > 0.5
    mask[3] = False
    return mask


OPTIONS = {
    "causal": lambda *_: {"is_causal": True},
    "plain": lambda *_: {"scale": 0.1},
    "padded": lambda _, keys: {"attn_mask": (torch.arange(keys) < torch.tensor([[keys], [700]]))[:, None, None]},
    "masked": lambda *lengths: {"attn_mask": blank_row(*lengths)},
    "biased": lambda *lengths: {"attn_mask": torch.randn(lengths)},
}


def test_the_blockwise_form_matches_the_cpu_at_4096():
    leaves = operands(4096, 4096, 128)
    assert_close(sdpa("tpu", leaves, is_causal=True), sdpa("cpu", leaves, is_causal=True), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_blockwise_form_takes_short_blocks_and_grouped_heads(name):
    leaves, options = operands(2000, 2200, 8, (4, 2), 2), OPTIONS[name](2000, 2200) | {"enable_gqa": True}
    assert_close(sdpa("tpu", leaves, **options), sdpa("cpu", leaves, **options), rtol=1e-4, atol=1e-4)


def test_blockwise_dropout_draws_the_mask_of_the_plain_form():
    leaves, results = operands(2100, 2100, 8, (1, 1)), []
    try:
        for uses_kernels in (False, True):
            _C.set_uses_kernels(uses_kernels)
            torch.manual_seed(1)
            results.append(sdpa("tpu", leaves, dropout_p=0.3))
    finally:
        _C.set_uses_kernels(True)
    assert_close(*results, rtol=1e-4, atol=1e-4)


SPLASH_CASES = ["causal", "padded", *(pytest.param(x, marks=pytest.mark.long) for x in ("plain", "masked", "biased"))]


def splash_arguments(name):
    return operands(2100, 2100, 64, (2, 1), 2, torch.bfloat16), OPTIONS[name](2100, 2100) | {"enable_gqa": True}


@pytest.mark.parametrize("name", SPLASH_CASES)
def test_splash_matches_the_cpu(name):
    leaves, options = splash_arguments(name)
    with recording_for("v6e", run=True) as observer:
        actual = on("cpu", sdpa("tpu", leaves, **options))
    assert any("tpu_custom_call" in program.text for program in observer.programs)
    for ours, exact in zip(actual, sdpa("cpu", [x.float() for x in leaves], **options), strict=True):
        assert (ours - exact).abs().max() < 0.02 * exact.abs().max()


@pytest.mark.libtpu
@pytest.mark.parametrize("name", SPLASH_CASES)
def test_splash_compiles_for_a_v6e(name):
    leaves, options = splash_arguments(name)
    with torch.tpu.rehearse("v6e", run=True) as report:
        on("cpu", sdpa("tpu", leaves, **options))
    assert "splash attention" in {kernel["kernel"] for kernel in report.kernels}


def attend_causally(length, dtype):
    leaves = [torch.ones(1, 16, length, 128, dtype=dtype, device="tpu", requires_grad=True) for _ in range(3)]
    F.scaled_dot_product_attention(*leaves, is_causal=True).sum().backward()
    return leaves


def largest_array(programs):
    shapes = {shape for program in programs for shape in re.findall(r"tensor<([\dx]+)x[a-z]", program.text)}
    return max(math.prod(map(int, shape.split("x"))) for shape in shapes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("target", "length"), [("v6e", 4096), ("v5e", 32768)])
def test_long_attention_gets_the_kernel_in_bfloat16_and_never_holds_whole_scores(target, length, dtype):
    with recording_for(target) as observer:
        _held = attend_causally(length, dtype)
    assert any("tpu_custom_call" in program.text for program in observer.programs) == (dtype == torch.bfloat16)
    assert largest_array(observer.programs) == 16 * length * 128


@pytest.mark.libtpu
@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, "splash"), (torch.float32, "blockwise")])
def test_causal_attention_at_32768_fits_in_4_gib(dtype, kernel):
    with torch.tpu.rehearse("v5e") as report:
        _held = attend_causally(32768, dtype)
    assert report.hbm_bytes < 4 * GIB
    assert {found["kernel"] for found in report.kernels} == {f"{kernel} attention"}


def train_on_changing_lengths():
    _C.forget_programs()
    lengths = (4096 - torch.randperm(1900)[:60]).tolist()
    layer = torch.nn.Linear(256, 768, dtype=torch.bfloat16, device="tpu")
    optimizer = torch.optim.SGD(layer.parameters())
    for length in [4096, *lengths]:
        x = torch.ones(1, length, 256, dtype=torch.bfloat16, device="tpu")
        heads = layer(x).view(1, length, 3, 2, 128).permute(2, 0, 3, 1, 4)
        F.scaled_dot_product_attention(*heads, is_causal=True).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return layer


@pytest.mark.long
def test_changing_lengths_share_programs_that_hold_the_kernel():
    with recording_for("v6e") as observer:
        _held = train_on_changing_lengths()
    assert 0 < sum("tpu_custom_call" in program.text for program in observer.programs) <= len(observer.programs) <= 16


@pytest.mark.libtpu
@pytest.mark.long
def test_the_programs_of_changing_lengths_compile_for_a_v6e():
    with torch.tpu.rehearse("v6e") as report:
        _held = train_on_changing_lengths()
    assert "splash attention" in {kernel["kernel"] for kernel in report.kernels}


def test_asking_for_a_fused_kernel_of_cuda_gives_ours():
    leaves = on("tpu", operands(8, 8))
    for backend, chosen in (
        ("FLASH_ATTENTION", "OVERRIDEABLE"),
        ("EFFICIENT_ATTENTION", "OVERRIDEABLE"),
        ("MATH", "MATH"),
    ):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            assert torch._fused_sdp_choice(*leaves) == getattr(SDPBackend, chosen).value


def window(_batch, _head, query, key):
    return (key <= query) & (query - key < 300)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_flex_attention_with_a_score_function_a_block_mask_and_a_learned_buffer(compiles):
    leaves = [*operands(700, 900, 16, (4, 2), 2), torch.rand(4, requires_grad=True)]
    ours, queries, keys = on("tpu", leaves), torch.arange(700)[:, None], torch.arange(900)

    def sloped(score, _batch, head, query, key):
        return score + ours[3][head] * (key - query) / 100

    mask = create_block_mask(window, None, None, 700, 900, device="tpu")
    attend = torch.compile(flex_attention, fullgraph=True) if compiles else flex_attention
    with counting() as counts:
        actual = with_gradients(attend, *ours, score_mod=sloped, block_mask=mask, enable_gqa=True)
    bias = (leaves[3][:, None, None] * (keys - queries) / 100).masked_fill(~window(0, 0, queries, keys), -torch.inf)
    expected = with_gradients(F.scaled_dot_product_attention, *leaves, attn_mask=bias, enable_gqa=True)
    assert counts["host_reads"] == 0
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_holds_no_array_larger_than_its_operands():
    length = 65536
    with recording_for("v5e") as observer:
        mask = create_block_mask(window, None, None, length, length, device="tpu")
        leaves = [torch.ones(1, 8, length, 128, device="tpu").bfloat16().requires_grad_() for _ in range(3)]
        observer.flush()
        earlier = len(observer.programs)
        flex_attention(*leaves, block_mask=mask).sum().backward()
    assert largest_array(observer.programs[earlier:]) == leaves[0].numel()


@pytest.mark.libtpu
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_linear_in_memory():
    def peak(length):
        with torch.tpu.rehearse("v5e") as report:
            mask = create_block_mask(window, None, None, length, length, device="tpu")
            leaves = [torch.ones(1, 8, length, 128, device="tpu").bfloat16().requires_grad_() for _ in range(3)]
            report.clear()
            flex_attention(*leaves, block_mask=mask).sum().backward()
        return max(program.hbm_bytes for program in report.programs)

    assert peak(131072) < 2.1 * peak(65536)  # Shorter ones live in part in the chip's vector memory.
