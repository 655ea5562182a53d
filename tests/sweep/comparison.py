"""Moves arguments to the device, and judges what comes back."""

from collections import Counter

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves, tree_map

# How many results each tolerance has passed, since the runner last cleared it.
passed_by = Counter()


def to_tpu(value):
    """A copy with the same strides, offset and storage around it."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage().to(device="tpu")
        copy = torch.empty(0, dtype=value.dtype, device="tpu").set_(
            storage, value.storage_offset(), value.shape, value.stride()
        )
        return (copy.conj() if value.is_conj() else copy).requires_grad_(value.requires_grad)
    return "tpu" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def to_double(value):
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.detach().to(torch.promote_types(value.dtype, torch.float64)).requires_grad_(value.requires_grad)
    return value


def moved(tree, move):
    return tree_map(move, tree, is_leaf=lambda x: isinstance(x, torch.Size))


def _layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def assert_same_metadata(actual, expected, strides):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), f"{len(actual)} results, expected {len(expected)}"
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
                f"got {ours.dtype}{list(ours.shape)}, expected {theirs.dtype}{list(theirs.shape)}"
            )
            assert not strides or _layout(ours) == _layout(theirs), (
                f"strides {ours.stride()}, expected {theirs.stride()}"
            )


def assert_same_values(actual, expected, compute_exact):
    """Holds each result to torch.testing's default tolerance.

    That tolerance is for equal algorithms. A sum in another order misses it wherever terms cancel, and so does a result
    that is rounded less often than the CPU's. So a result that misses is still right if it is about as near as the
    CPU's to `compute_exact()`, the same call in float64: within four times the CPU's worst error, plus the default
    tolerance at the scale of the largest element.
    """
    for position, (ours, theirs) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if not isinstance(theirs, torch.Tensor | float | complex):
            assert ours == theirs, f"got {ours}, expected {theirs}"
            continue
        ours, theirs = (torch.as_tensor(x).detach().cpu() for x in (ours, theirs))
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError as miss:
            try:
                exact = torch.as_tensor(tree_leaves(compute_exact())[position]).detach()
            except RuntimeError:
                raise miss from None
            if not _is_as_accurate(ours, theirs, exact):
                raise
            passed_by["second"] += 1
        else:
            passed_by["first"] += 1


def _is_as_accurate(ours, theirs, exact):
    if not (theirs.is_floating_point() or theirs.is_complex()) or exact.shape != theirs.shape:
        return False
    finite = theirs.isfinite() & exact.isfinite()
    if not finite.any() or not torch.isclose(ours[~finite], theirs[~finite], equal_nan=True).all():
        return False
    dtype = theirs.dtype
    ours, theirs, exact = (to_double(x[finite]) for x in (ours, theirs, exact))
    return (ours - exact).abs().max() <= second_tolerance((theirs - exact).abs().max(), exact.abs().max(), dtype)


def second_tolerance(error_of_the_cpu, size, dtype):
    relative, absolute = default_tolerances(dtype)
    return 4 * error_of_the_cpu + absolute + relative * size
