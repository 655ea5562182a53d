"""The single ops that most scripts run, whatever their model. A kernel is for one shape: these are usual ones."""

import itertools

import torch
from torch import nn

_WIDTHS = (64, 128, 256, 512, 768, 1024, 2048, 4096)


def _scalars(dtype: torch.dtype) -> None:
    x, y = (torch.ones((), dtype=dtype, device="tpu") for _ in range(2))
    for op in (torch.add, torch.sub, torch.mul, torch.div, torch.gt, torch.lt, torch.eq):
        op(x, y)
        op(x, 2)
    for update in (torch.Tensor.add_, torch.Tensor.mul_):
        update(x, y)
        update(x, 2)
    torch.zeros_like(x).isfinite()


def _parameter(shape: tuple[int, ...]) -> None:
    """Its initialisation, its optimizer's state, its casts and its accumulating gradient."""
    x = torch.empty(shape, device="tpu")
    for initialise in (nn.init.zeros_, nn.init.ones_, nn.init.uniform_, nn.init.normal_):
        initialise(x)
    x.bfloat16().float()
    x.add_(torch.ones_like(x))


def run_all() -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        _scalars(dtype)
    for width in _WIDTHS:
        for shape in ((width,), (4 * width,), (width, width), *itertools.permutations((width, 4 * width))):
            _parameter(shape)
