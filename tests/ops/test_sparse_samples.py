"""Each op that PyTorch's OpInfo database has sparse samples for gives the CPU's result, by the fallback or not."""

import itertools

import pytest
import torch
from helpers import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
EVERYDAY = {("sin", "coo"), ("abs", "csr"), ("sparse.sampled_addmm", "csr")}
MOST_SAMPLES = 5


def cases():
    for info, (name, layout) in itertools.product(op_db, LAYOUTS.items()):
        if info.supports_sparse_layout(layout) or (info.name.startswith("sparse.") and name == "csr"):
            marks = () if (info.full_name, name) in EVERYDAY else pytest.mark.long
            yield pytest.param(info, name, id=f"{info.full_name}-{name}", marks=marks)


def samples_of(info, name):
    """Where an entry has no sparse samples of its own, PyTorch's tests make the input of its dense ones sparse."""
    arguments = "cpu", torch.float32
    try:
        found = list(getattr(info, f"sample_inputs_sparse_{name}")(*arguments))
    except NotImplementedError:
        found = []
    if not found:
        found = [x for x in info.sample_inputs(*arguments) if isinstance(x.input, torch.Tensor)]
        found = [x for x in found if name == "coo" or x.input.dim() == 2]
        for x in found:
            if x.input.layout == torch.strided and not info.name.startswith("sparse."):
                x.input = x.input.to_sparse(layout=LAYOUTS[name], blocksize=(1, 1) if name[0] == "b" else None)
    return found[:: -(-len(found) // MOST_SAMPLES)]


def forms_of(info):
    def into(x, *args, **kwargs):
        out = info.op(x, *args, **kwargs)
        return info.op(
            x, *args, **kwargs, out=out.clone().zero_() if out.layout == torch.strided or out.is_sparse else out
        )

    in_place = info.inplace_variant and (lambda x, *args, **kwargs: (info.inplace_variant(x, *args, **kwargs), x))
    return filter(None, [info.op, in_place, info.supports_out and into])


def run(form, sample, device):
    moved = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), (sample.input, sample.args, sample.kwargs))
    kwargs = moved[2] | ({"device": device} if "device" in moved[2] else {})
    return [x for x in tree_leaves(form(moved[0], *moved[1], **kwargs)) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(("info", "name"), list(cases()))
def test_sparse_samples(info, name, record_property):
    counts = dict.fromkeys(("on the device", "fell back", "refused by the CPU"), 0)
    for sample, form in itertools.product(samples_of(info, name), list(forms_of(info))):
        try:
            expected = run(form, sample, "cpu")
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            counts["refused by the CPU"] += 1
            continue
        actual = run(form, sample, "tpu")
        counts["fell back" if torch.tpu.stats()["fallbacks"] else "on the device"] += 1
        torch.tpu.reset_stats()
        assert [(x.layout, x.dtype, x.shape) for x in actual] == [(x.layout, x.dtype, x.shape) for x in expected]
        assert all(x.is_tpu for x in actual)
        if not info.name.startswith(("empty", "rand")):
            assert_close([x.cpu().to_dense() for x in actual], [x.to_dense() for x in expected])
    record_property("counts", counts)
    assert any(counts.values())
