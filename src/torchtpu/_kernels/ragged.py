"""Grouped products, whose groups' sizes are data: the TPU's ragged dot, and elsewhere a loop over the groups."""

import hashlib

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu import _C
from torchtpu._decompositions.table import aten, decomposes, dynamic_index, dynamic_update, expect, fori_loop, iota

_ELEMENTS = {torch.bfloat16: "bf16", torch.float32: "f32", torch.int32: "i32"}
_ROWS = 128  # The ragged size is rounded up to these, so that nearby sizes can share a program.


def _by_groups(tensors: list[Tensor]) -> list[Tensor]:
    a, b, ends = tensors
    group = torch.searchsorted(ends.long(), iota(len(a), a), right=True)

    def step(i: Tensor, result: Tensor, a: Tensor, b: Tensor, group: Tensor) -> list[Tensor]:
        in_group = (group == i)[:, None]
        if b.dim() == 3:
            return [torch.where(in_group, a @ dynamic_index(b, 0, i), result)]
        return [dynamic_update(result, 0, i, torch.where(in_group, a, 0).T @ torch.where(in_group, b, 0))]

    return fori_loop(len(ends), step, [a.new_zeros(_result_shape(a, b, ends))], [a, b, group])


def _result_shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    return (len(a), b.size(2)) if b.dim() == 3 else (len(ends), a.size(1), b.size(1))


def _ragged_dot_text(a: Tensor, b: Tensor, sizes: Tensor) -> str:
    def tensor_type(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
        return f"tensor<{'x'.join(map(str, shape))}x{_ELEMENTS[dtype]}>"

    types, result = (
        [tensor_type(x.dtype, x.shape) for x in (a, b, sizes)],
        tensor_type(a.dtype, _result_shape(a, b, sizes)),
    )
    summed, groups = (1, ", rhs_group_dimensions = [0]") if b.dim() == 3 else (0, "")
    level = ("DEFAULT", "HIGH", "HIGHEST")[_C.precision_in_force() if a.dtype == torch.float32 else 0]
    text = f"""(%a: {types[0]}, %b: {types[1]}, %sizes: {types[2]}) -> {result} {{
  %0 = "chlo.ragged_dot"(%a, %b, %sizes) {{ragged_dot_dimension_numbers = #chlo.ragged_dot<
    lhs_contracting_dimensions = [{summed}], rhs_contracting_dimensions = [{summed}],
    lhs_ragged_dimensions = [0]{groups}>, precision_config = [#chlo<precision {level}>, #chlo<precision {level}>]}}
    : ({", ".join(types)}) -> {result}
  return %0 : {result}
}}
"""
    return f"func.func private @ragged_dot_{hashlib.sha256(text.encode()).hexdigest()[:16]}{text}"


def _ragged(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """The rows of `a` are in groups. Each meets its own matrix of `b`, or is summed with the same rows of `b`."""
    rows = len(a)
    if 0 in (a.numel(), b.numel(), len(ends)):
        return a.new_zeros(_result_shape(a, b, ends))
    sizes = ends.diff(prepend=ends.new_zeros(1))
    torch._assert_async((sizes >= 0).all() & (ends[-1] <= rows), "expected offsets that rise, within the grouped size")
    a, b = (F.pad(x, (0, 0, 0, -rows % _ROWS)) if x.dim() == 2 else x for x in (a, b))
    types = [(x.dtype, tuple(x.shape)) for x in (a, b, sizes)]
    text = _ragged_dot_text(a, b, sizes) if a.dtype in (torch.bfloat16, torch.float32) else ""

    def portable(tensors: list[Tensor]) -> list[Tensor]:
        return _by_groups([*tensors[:2], tensors[2].cumsum(0)])

    (result,) = _C.Kernel("grouped_mm", text, types, [(a.dtype, _result_shape(a, b, ends))], portable).run(
        [a, b, sizes], []
    )
    return result if b.dim() == 2 else torch.where(iota(rows, a)[:, None] < ends[-1], result[:rows], 0)


@decomposes(aten._grouped_mm.default)
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    fits = a.dim() in (2, 3) and b.dim() in (2, 3) and a.size(-1) == b.size(-2) and a.dtype == b.dtype
    expect(fits, f"grouped_mm(): expected 2-d or 3-d operands of one dtype to multiply, got {a.shape} and {b.shape}")
    expect(bias is None and dtype in (None, a.dtype), "grouped_mm(): expected no bias, and the operands' dtype")
    expect((ends is None) == (a.dim() == b.dim() == 3), "grouped_mm(): expected offsets exactly if an operand is 2-d")
    if ends is None:
        return a.bmm(b)
    fits = ends.dim() == 1 and ends.dtype == torch.int and all(len(x) == len(ends) for x in (a, b) if x.dim() == 3)
    expect(fits, "grouped_mm(): expected one int32 offset for each group")
    if b.dim() == 3:
        return _ragged(a, b, ends)
    return _ragged(b.T, a.mT, ends).T.contiguous() if a.dim() == 3 else _ragged(a.T, b, ends)
