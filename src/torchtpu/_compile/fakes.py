"""Shapes for torch.compile, where PyTorch's meta kernel holds the device to the limits of CUDA."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_impls import register_op_impl


def _grouped_mm(
    _mode: object, _op: object, a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any
) -> Any:
    """CUDA takes only bfloat16, in aligned rows."""
    if a.device.type != "tpu":
        return NotImplemented
    groups = [a.size(0)] if offs is None else [offs.size(0)] if a.dim() == b.dim() else []
    return a.new_empty(*groups, a.size(-2), b.size(-1))


def register() -> None:
    register_op_impl(torch.ops.aten._grouped_mm.default)(_grouped_mm)
