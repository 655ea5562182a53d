"""An entry's samples with extreme values in them. They keep their shapes, so all cases share the same programs."""

import copy
import math

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


def _far(x):
    return 1e3 if x.dtype == torch.float16 else 1e20


def _sprinkled(x, value):
    places = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0))
    return x.masked_fill((places <= x.numel() // 8).reshape(x.shape), value)


CASES = {
    "zeros": torch.zeros_like,
    "ties": lambda x: (2 * x / x.abs().max().clamp(min=1)).round() / 2,
    "huge": lambda x: x * _far(x),
    "tiny": lambda x: x / _far(x),
    "large mean": lambda x: x + 4 / math.sqrt(torch.finfo(x.dtype).eps),
    "inf": lambda x: _sprinkled(x, math.inf),
    "-inf": lambda x: _sprinkled(x, -math.inf),
    "all -inf": lambda x: torch.full_like(x, -math.inf),
    "nan": lambda x: _sprinkled(x, math.nan),
}


def _leaves(sample):
    return tree_flatten((sample.input, sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size))


def _operands(leaves):
    return [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]


def suits(sample):
    """Whether extreme values can stand among ordinary ones in it, and it is small enough to run for each case."""
    leaves, _ = _leaves(sample)
    return 4 <= max((leaves[i].numel() for i in _operands(leaves)), default=0) <= 2000


def variants(sample, case):
    """Yields each of the first floating-point operands' numbers, and the sample with that one made extreme.

    Where two extreme operands meet, the order of a sum decides between NaN and infinity.
    """
    leaves, structure = _leaves(sample)
    for operand, i in enumerate(_operands(leaves)[:3]):
        extreme = CASES[case](leaves[i].detach()).requires_grad_(leaves[i].requires_grad)
        variant = copy.copy(sample)
        variant.input, variant.args, variant.kwargs = tree_unflatten(
            [*leaves[:i], extreme, *leaves[i + 1 :]], structure
        )
        variant.name = f"operand {operand}"
        yield operand, variant
