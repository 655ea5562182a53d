"""Holds the device's results to the CPU's: in the same dtype for NaN and infinity, and in float64 for the error."""

import contextlib
import functools

import torch
from helpers import flushing_denormals
from sweep.comparison import second_tolerance
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._comparison import default_tolerances
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Ops with one right result to the last bit, or that round nothing. A rival never changes them, so what fusion does
# between them has no excuse.
EXACT = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "sgn", "sqrt", "reciprocal", "maximum", "amax", "amin"}
EXACT |= {"relu", "threshold_backward", "clamp", "where", "masked_fill", "cat", "clone", "_to_copy", "slice_backward"}
EXACT |= {"max_pool2d_with_indices", "scalar_tensor", "_unsafe_view", "zeros", "new_zeros", "new_empty_strided", "flip"}

NORMS = {"native_layer_norm", "native_batch_norm", "native_group_norm"}

RIVALS = 24


class Rival(TorchDispatchMode):
    """Another right implementation on the CPU: it rounds each inexact op differently.

    Rival 0 computes an op in float64. The others add noise to that: a few units in the last place, and as much as the
    CPU's own kernel has erred where terms cancel. Whether infinite terms make an infinity or a NaN depends on how a
    kernel arranges them, so they toss a coin for that.
    """

    def __init__(self, number):
        super().__init__()
        self.number, self.noise = number, torch.Generator().manual_seed(number)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        plain = op(*args, **kwargs)
        is_inexact = not (op.is_view or op._schema.is_mutable or op.overloadpacket.__name__ in EXACT)
        if not is_inexact or not any(map(_is_float, tree_leaves((args, kwargs)))):
            return plain
        widen = functools.partial(tree_map_only, _is_float, torch.Tensor.double)
        exact = op(*widen(args), **{name: torch.float64 if name == "dtype" else widen(x) for name, x in kwargs.items()})
        sums = torch.Tag.pointwise not in op.tags
        without_nan = op(*tree_map_only(_is_float, lambda x: x.masked_fill(x.isnan(), 1), args), **kwargs)
        for ours, better, own in zip(*map(tree_leaves, (plain, exact, without_nan)), strict=True):
            if not _is_float(ours):
                continue
            ours.copy_(self.rounded(ours, better, sums))
            if sums and self.number > 0 and self.toss():
                infinity = torch.inf if self.toss() else -torch.inf
                ours.copy_(ours.masked_fill(ours.isinf(), torch.nan).masked_fill(own.isnan(), infinity))
        return plain

    def toss(self):
        return torch.rand((), generator=self.noise) < 0.5

    def rounded(self, plain, exact, sums):
        if self.number == 0:
            return exact
        error = (plain - exact).abs().nan_to_num(0, 0)
        if plain.dim() and sums:
            error = torch.maximum(error, error.mean(-1, keepdim=True))
        size = error + 2 * torch.finfo(torch.float32).eps * exact.abs().nan_to_num(0, 0)
        return exact + size * torch.randn(plain.shape, generator=self.noise)


class DecomposedNorms(TorchDispatchMode):
    """Norms by PyTorch's own decompositions, as it compiles them. They overflow in other places than its kernels."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_norm = op.overloadpacket.__name__.removesuffix("_backward") in NORMS
        return (decomposition_table[op] if is_norm else op)(*args, **(kwargs or {}))


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def kinds(x):
    """0 for a finite number, 1 and -1 for the infinities, 2 for NaN."""
    return x.isposinf().int() - x.isneginf().int() + 2 * x.isnan().int()


def complaint(ours, references, exact):
    """What is wrong with `ours`, if it is not as good as the `references`. The first is the CPU's."""
    theirs = torch.stack(references)
    is_decided = (kinds(theirs) == kinds(theirs[0])).all(0)
    unlike = torch.where(is_decided, kinds(ours) != kinds(theirs[0]), ours.isfinite() & ~theirs.isfinite().any(0))
    if unlike.any():
        return f"{unlike.sum()} of {ours.numel()} are like {ours[unlike][0]} for {theirs[0][unlike][0]}"
    finite = is_decided & ours.isfinite()
    if not finite.any():
        return None
    # Where only float64 overflows or makes a NaN, it is no yardstick.
    exact = torch.where(exact.isfinite(), exact, theirs[0].double())[finite]
    bound = second_tolerance((theirs[:, finite] - exact).abs().max(), exact.abs().max(), ours.dtype)
    error = (ours[finite] - exact).abs().max()
    return f"an error of {error:.3g}, beyond {bound:.3g}" if error > bound else None


class Judge:
    def __init__(self, model):
        self.model = model
        self.expected = self._run()

    def _run(self, dtype=None, mode=None):
        with flushing_denormals(), mode or contextlib.nullcontext():
            return self.model.run("cpu", dtype)

    @functools.cached_property
    def exact(self):
        return self._run(torch.float64)

    @functools.cached_property
    def rivals(self):
        # Where a score is +inf, the CPU's flash attention may give zeros, and its plain attention gives NaN.
        with sdpa_kernel(SDPBackend.MATH):
            plain = [self._run(mode=Rival(number)) for number in range(RIVALS // 4)]
        return plain + [self._run(mode=mode) for mode in (*map(Rival, range(RIVALS - len(plain))), DecomposedNorms())]

    def verdict(self, name, ours):
        """The first measure that `ours` meets. Raises if there is none."""
        theirs = self.expected[name]
        if torch.isclose(ours, theirs, *default_tolerances(ours), equal_nan=True).all():
            return "default tolerance"
        if not complaint(ours, [theirs], self.exact[name]):
            return "second tolerance"
        fault = complaint(ours, [theirs, *(rival[name] for rival in self.rivals)], self.exact[name])
        assert not fault, f"{name}: {fault}"
        return "ill-conditioned"
