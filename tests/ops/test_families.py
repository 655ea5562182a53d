"""Ops that OpInfo has no entry for on the CPU, or whose corners its samples miss."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_matches_cpu, counting, on


@pytest.mark.parametrize("shapes", [((12, 8), (3, 8, 4)), ((3, 4, 8), (8, 12)), ((4, 12), (12, 8))], ids=str)
def test_grouped_products_read_nothing_back(shapes):
    inputs = *(torch.randn(shape) for shape in shapes), torch.tensor([4, 4, 12], dtype=torch.int32)
    with counting() as counts:
        result = torch._grouped_mm(*on("tpu", inputs))
    assert counts["host_reads"] == 0
    assert_close(result, torch._grouped_mm(*inputs))


def test_int8_and_float8_products():
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    # The CPU's own int8 kernel saturates under AVX2.
    assert_close(torch._int_mm(*on("tpu", (a, b))), a.int() @ b.int(), check_stride=True)
    a, b = torch.randn(2, 32, 32).to(torch.float8_e4m3fn)
    scaled = torch._scaled_mm(*on("tpu", (a, b.t(), torch.tensor(0.5), torch.tensor(3.0))), out_dtype=torch.float32)
    assert_close(scaled, 1.5 * a.float() @ b.float().t())


def test_a_product_can_keep_its_wide_accumulator():
    a, b = torch.randn(2, 8, 8).bfloat16()
    assert_close(torch.mm(a.to("tpu"), b.to("tpu"), out_dtype=torch.float32), a.float() @ b.float())


def test_a_failed_cholesky_names_the_minor():
    matrices = torch.stack([torch.eye(3), torch.diag(torch.tensor([1.0, -1, 1]))]).to("tpu")
    assert torch.linalg.cholesky_ex(matrices).info.tolist() == [0, 2]
    with pytest.raises(torch.linalg.LinAlgError, match="order 2"):
        torch.linalg.cholesky(matrices)


def test_special_functions_far_from_the_origin():
    def functions(x, p):
        special = torch.special
        return special.i0e(x), special.erfcx(x.abs()), special.scaled_modified_bessel_k1(x.abs()), special.ndtri(p)

    x, p = torch.tensor([-300, -17.9, 0.01, 4.6, 18.1, 60]), torch.tensor([0, 1e-30, 1e-5, 0.03, 0.5, 0.999, 1])
    assert_matches_cpu(functions, x, p, rtol=1e-5, atol=0)


def test_packed_sequences_and_cells():
    def run(device):
        torch.manual_seed(0)
        results = []
        for module in (torch.nn.LSTM(3, 4), torch.nn.GRU(3, 4)):
            x = torch.randn(4, 2, 3).to(device)
            output = module.to(device)(torch.nn.utils.rnn.pack_padded_sequence(x, [4, 2]))[0].data
            results.append((output, torch.autograd.grad(output.sin().sum(), list(module.parameters()))))
        return results

    assert_close(run("tpu"), run("cpu"))


def test_the_transformer_encoders_fast_path_with_padding():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = encoder.to("tpu")(x.to("tpu"), src_key_padding_mask=padding.to("tpu"))
    assert_close(actual.cpu()[~padding], expected[~padding])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_interpolation_by_uneven_factors(mode):
    def resize(x):
        results = [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (0.6, 1.3, 2.3)]
        return results, torch.autograd.grad(sum(y.sin().sum() for y in results), x)

    assert_matches_cpu(resize, torch.randn(1, 2, 7, 9, requires_grad=True))
