"""`torch.tpu.ops`: ops that a TPU has and PyTorch does not name, and the general ones of Google's torch_tpu."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu._torch_compat import jagged
from torchtpu.tpu._collectives import all_gather_dim, ragged_all_to_all, recv, reduce_scatter_dim, send
from torchtpu.tpu._left_out import refusal
from torchtpu.tpu._pooling import (
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)

__all__ = [
    "align_jagged_to_multiple",
    "all_gather_dim",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "optimization_barrier",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "recv",
    "reduce_scatter_dim",
    "send",
    "splash_sdpa",
    "strip_jagged_padding",
]

__getattr__ = refusal("torch.tpu.ops")

_SPLASH_TUNING = [
    "block_q",
    "block_kv",
    "block_dkv",
    "block_kv_compute",
    "block_q_dkv",
    "block_kv_dkv",
    "block_kv_dkv_compute",
    "block_q_dq",
    "block_kv_dq",
    "use_fused_bwd_kernel",
    "use_vmap_bwd",
    "q_layout",
    "k_layout",
    "v_layout",
]


def optimization_barrier(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies of `inputs`, across which the compiler moves, fuses and merges nothing."""
    from torchtpu._kernels import barrier

    if isinstance(inputs, Tensor):
        raise TypeError("optimization_barrier(): expected a list of tensors, got a tensor")
    if any(x.device.type != "tpu" or x.device != inputs[0].device for x in inputs):
        raise ValueError(f"optimization_barrier(): expected one tpu device, got {[str(x.device) for x in inputs]}")
    return barrier.optimization_barrier(list(inputs)) if inputs else []


def _ends(op: str, group_sizes: Tensor) -> Tensor:
    if group_sizes.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}(): expected int32 or int64 group sizes, got {group_sizes.dtype}")
    return group_sizes.cumsum(0, dtype=torch.int32)


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(x.shape)) for x in tensors)


def ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies each group of rows of `lhs` (m, k) by its own matrix of `rhs` (groups, k, n). Other rows give 0."""
    if lhs.dim() != 2 or rhs.dim() != 3 or lhs.size(1) != rhs.size(1) or group_sizes.shape != rhs.shape[:1]:
        shapes = _shapes(lhs, rhs, group_sizes)
        raise ValueError(f"ragged_dot(): expected the shapes (m, k), (groups, k, n) and (groups,), got {shapes}")
    result = torch._grouped_mm(lhs, rhs, _ends("ragged_dot", group_sizes))
    return result if out is None else torch.cat([result], out=out)


def ragged_dot_weight_grad(lhs: Tensor, grad_output: Tensor, group_sizes: Tensor) -> Tensor:
    """The gradient (groups, k, n) of `ragged_dot`'s `rhs`."""
    if lhs.dim() != 2 or grad_output.dim() != 2 or len(lhs) != len(grad_output) or group_sizes.dim() != 1:
        shapes = _shapes(lhs, grad_output, group_sizes)
        raise ValueError(f"ragged_dot_weight_grad(): expected the shapes (m, k), (m, n) and (groups,), got {shapes}")
    return torch._grouped_mm(lhs.T, grad_output, _ends("ragged_dot_weight_grad", group_sizes))


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
    **tuning: Any,
) -> Tensor:
    """`scaled_dot_product_attention`, which chooses its kernel and blocks itself, whatever `tuning` says.

    With `local_window_size`, a query sees its own position and so many before it, whatever `is_causal` says.
    """
    if unknown := [name for name in tuning if name not in _SPLASH_TUNING]:
        raise TypeError(f"splash_sdpa() got an unexpected keyword argument {unknown[0]!r}")
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"splash_sdpa(): expected shapes of (batch, heads, length, width), got {_shapes(q, k, v)}")
    if local_window_size is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    if local_window_size < 0:
        raise ValueError(f"splash_sdpa(): expected a local_window_size of at least 0, got {local_window_size}")
    behind = torch.arange(q.size(2), device=q.device)[:, None] - torch.arange(k.size(2), device=q.device)
    is_visible = (behind >= 0) & (behind <= local_window_size)
    return F.scaled_dot_product_attention(q, k, v, is_visible, scale=scale, enable_gqa=enable_gqa)


def _jagged_values(op: str, nt: Tensor) -> tuple[Tensor, int]:
    if nt.layout != torch.jagged:
        raise TypeError(f"{op}(): expected a nested tensor of the layout torch.jagged, got {nt.layout}")
    return nt.values(), jagged.ragged_dim(nt)


def align_jagged_to_multiple(nt: Tensor, multiple: int = 128, padding_value: float | bool = 0.0) -> Tensor:
    """The same sequences, in a buffer of a multiple of `multiple` tokens, so that more batches share a program."""
    values, dim = _jagged_values("align_jagged_to_multiple", nt)
    if multiple < 1:
        raise ValueError(f"align_jagged_to_multiple(): expected a multiple of at least 1, got {multiple}")
    shape = list(values.shape)
    shape[dim] = -shape[dim] % multiple
    return jagged.with_values(nt, torch.cat([values, values.new_full(shape, padding_value)], dim)) if shape[dim] else nt


def strip_jagged_padding(nt: Tensor, valid_tokens: int | None = None) -> Tensor:
    """A view without the tokens after the last sequence. Without `valid_tokens`, the host reads the last offset."""
    values, dim = _jagged_values("strip_jagged_padding", nt)
    if valid_tokens is None:
        valid_tokens = int(nt.offsets()[-1])  # type: ignore[attr-defined]
    return nt if valid_tokens == values.size(dim) else jagged.with_values(nt, values.narrow(dim, 0, valid_tokens))
