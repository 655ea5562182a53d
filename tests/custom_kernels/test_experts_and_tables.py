"""Grouped products, and lookups in large tables."""

import copy
import re

import dlrm
import pytest
import torch
import torch.nn.functional as F
from chipless import recording_for
from helpers import assert_close, assert_matches_cpu, counting, on
from torch import nn


def by_groups(x, weights, sizes):
    rest = len(x) - int(sizes.sum())
    parts = zip(x.split([*sizes.tolist(), rest]), [*weights, weights[0] * 0], strict=True)
    return torch.cat([rows @ weight for rows, weight in parts])


def mixture(x, router, up, down, product):
    shares, chosen = (x @ router).softmax(-1).topk(2)
    experts, order = chosen.flatten().sort(stable=True)
    sizes = experts.new_zeros(len(up)).index_add(0, experts, torch.ones_like(experts))
    outputs = product(product(x[order // 2], up, sizes).relu(), down, sizes) * shares.flatten()[order, None]
    loss = torch.zeros_like(x).index_add(0, order // 2, outputs).square().mean()
    return loss, torch.autograd.grad(loss, (router, up, down))


def mixture_inputs(dtype=torch.float32):
    shapes = (100, 128), (128, 4), (4, 128, 256), (4, 256, 128)
    return [(torch.randn(shape) / 8).to(dtype).requires_grad_() for shape in shapes]


def test_a_mixture_of_experts_matches_the_cpu_with_no_host_read():
    inputs = mixture_inputs()
    with counting() as counts:
        actual = mixture(*on("tpu", inputs), torch.tpu.ops.ragged_dot)
        torch.tpu.synchronize()
    assert (counts["host_reads"], counts["launches"]) == (0, 1)
    assert_close(actual, mixture(*inputs, by_groups))


RAGGED_DOTS = [("v5e", torch.float32), ("v6e", torch.bfloat16)]


@pytest.mark.parametrize(("target", "dtype"), RAGGED_DOTS)
def test_a_tpu_uses_its_ragged_dot(target, dtype):
    with recording_for(target) as observer:
        _held = mixture(*on("tpu", mixture_inputs(dtype)), torch.tpu.ops.ragged_dot)
    assert sum(program.text.count('"func.call"') for program in observer.programs) == 5  # None is for x.


@pytest.mark.libtpu
@pytest.mark.parametrize(("target", "dtype"), RAGGED_DOTS)
def test_the_ragged_dot_compiles(target, dtype):
    with torch.tpu.rehearse(target) as report:
        _held = mixture(*on("tpu", mixture_inputs(dtype)), torch.tpu.ops.ragged_dot)
    assert {kernel["kernel"] for kernel in report.kernels} == {"ragged dot"}


def test_empty_groups_spare_rows_and_wrong_sizes():
    x, weights, sizes = torch.randn(9, 8), torch.randn(3, 8, 4), torch.tensor([4, 0, 3])
    assert_close(torch.tpu.ops.ragged_dot(*on("tpu", (x, weights, sizes))), by_groups(x, weights, sizes))
    with pytest.raises(RuntimeError, match="expected offsets that rise"):
        torch.tpu.ops.ragged_dot(*on("tpu", (x, weights, sizes * 2))).cpu()
    with pytest.raises(ValueError, match="expected the shapes"):
        torch.tpu.ops.ragged_dot(*on("tpu", (x, weights, sizes[1:])))


@pytest.mark.parametrize("shapes", [((16, 8), (3, 8, 4)), ((3, 4, 8), (8, 16)), ((4, 16), (16, 8))], ids=str)
def test_each_form_of_grouped_mm(shapes):
    ends = torch.tensor([4, 12, 16], dtype=torch.int32)
    assert_matches_cpu(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), *map(torch.randn, shapes), ends)


def lookups_on_sparse_cores(report):
    return {kernel["kernel"] for kernel in report.kernels if kernel["core"] == "SparseCore"}


def lookups_marked_for_sparse_cores(observer):
    """The mark is among an op's attributes, which for a scatter come after its region."""
    texts = (text for program in observer.programs for text in program.text.split('"sparseoffload"')[:-1])
    return {re.findall(r'"stablehlo\.(gather|scatter)"', text)[-1] for text in texts}


TABLES = [("v5p", 50_000), ("v6e", 50_000), ("v7", 50_000), ("v5e", 50_000), ("v6e", 500)]


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("target", "rows"), TABLES)
def test_lookups_for_a_tpu_give_the_cpus_gradients_and_large_ones_ask_for_the_sparse_core(kind, target, rows):
    theirs, ids = kind(rows, 64), torch.randint(rows, (512, 4))
    ours = copy.deepcopy(theirs).to("tpu")
    with recording_for(target, run=True) as observer:
        ours(ids.to("tpu")).sin().sum().backward()
    theirs(ids).sin().sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert lookups_marked_for_sparse_cores(observer) == ({"gather", "scatter"} if rows > 500 else set())


@pytest.mark.libtpu
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("target", "rows"), TABLES)
def test_large_lookups_and_their_gradients_go_to_the_sparse_core(kind, target, rows):
    table = kind(rows, 64).to("tpu")
    with torch.tpu.rehearse(target, run=True) as report:
        table(torch.randint(rows, (512, 4)).to("tpu")).sin().sum().backward()
    assert lookups_on_sparse_cores(report) == ({"gather", "scatter"} if rows > 500 and target != "v5e" else set())


def test_the_recommender_trains_like_the_cpu():
    (ours, our_losses), (theirs, their_losses) = dlrm.train("tpu", 8), dlrm.train("cpu", 8)
    assert our_losses == pytest.approx(their_losses, rel=1e-4) and our_losses[-1] < our_losses[0]
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_recommender_asks_for_sparse_cores():
    with recording_for("v5p-8") as observer:
        dlrm.train("tpu", 2)
    assert lookups_marked_for_sparse_cores(observer) == {"gather", "scatter"}


@pytest.mark.libtpu
def test_the_recommender_rehearses_on_sparse_cores():
    with torch.tpu.rehearse("v5p-8") as report:
        dlrm.train("tpu", 2)
    assert lookups_on_sparse_cores(report) == {"gather", "scatter"}
    assert "SparseCore" in str(report)
