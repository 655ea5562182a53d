"""The ops of `torch.tpu.ops` that move data between ranks."""

import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtpu._torch_compat import causes_graph_break

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


def _size_and_name(op: str, group: Any) -> tuple[int, str]:
    if not dist.is_initialized():
        raise ValueError(f"{op}(): expected a process group; call torch.distributed.init_process_group() first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"{op}(): expected a process group that this rank is in, got {group!r}")
    return group.size(), group.group_name


def _wrapped(op: str, dim: int, x: Tensor) -> int:
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"{op}(): expected a dimension of the shape {tuple(x.shape)}, got {dim}")
    return dim % x.dim()


def all_gather_dim(input: Tensor, dim: int, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The ranks' tensors, joined along `dim`."""
    from torchtpu._torch_compat import collectives

    dim = _wrapped("all_gather_dim", dim, input)
    stacked = collectives.all_gather(input[None], *_size_and_name("all_gather_dim", group))
    return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def reduce_scatter_dim(
    input: Tensor, dim: int, group: "dist.ProcessGroup | None" = None, reduce_op: str = "sum"
) -> Tensor:
    """This rank's part, along `dim`, of the ranks' tensors reduced."""
    from torchtpu._torch_compat import collectives

    dim, (size, name) = _wrapped("reduce_scatter_dim", dim, input), _size_and_name("reduce_scatter_dim", group)
    if reduce_op not in _REDUCTIONS:
        raise ValueError(f"reduce_scatter_dim(): expected a reduce_op of {', '.join(_REDUCTIONS)}, got {reduce_op!r}")
    if input.size(dim) % size:
        raise ValueError(
            f"reduce_scatter_dim(): expected a size that divides among {size} ranks, got {input.size(dim)}"
        )
    parts = input.unflatten(dim, (size, input.size(dim) // size)).movedim(dim, 0)
    return collectives.reduce_scatter(parts, reduce_op, size, name).squeeze(0)


def ragged_all_to_all(
    operand: Tensor,
    output: Tensor,
    input_offsets: Tensor,
    send_sizes: Tensor,
    output_offsets: Tensor,
    recv_sizes: Tensor,
    process_group_name: str,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`output`, with the rows that the ranks send to this one.

    Rank `j` gets `send_sizes[j]` rows of `operand` from `input_offsets[j]` on, at its row `output_offsets[j]`. Longer
    lists give each rank several slices in a row. The sizes stay on the device, so every rank gets each whole `operand`
    and picks its rows: their shapes must be equal.
    """
    from torchtpu._torch_compat import collectives

    rank, size = collectives.rank_and_size(process_group_name)
    lists = input_offsets, send_sizes, output_offsets, recv_sizes
    if not operand.dim() or not output.dim() or operand.shape[1:] != output.shape[1:] or operand.dtype != output.dtype:
        got = " and ".join(f"{x.dtype} {tuple(x.shape)}" for x in (operand, output))
        raise ValueError(f"ragged_all_to_all(): expected an operand and an output with like rows, got {got}")
    if any(x.dim() != 1 or x.shape != send_sizes.shape or len(x) % size or not len(x) for x in lists):
        got = ", ".join(str(tuple(x.shape)) for x in lists)
        raise ValueError(f"ragged_all_to_all(): expected equally many offsets and sizes for {size} ranks, got {got}")
    if any(x.dtype not in (torch.int32, torch.int64) for x in lists):
        raise TypeError(f"ragged_all_to_all(): expected int32 or int64 lists, got {[x.dtype for x in lists]}")

    table = collectives.all_gather(torch.stack(lists[:3]).view(1, 3, size, -1).long(), size, process_group_name)
    sources, counts, targets = table[:, :, rank].unbind(1)  # By sender and slice.
    fits = (sources >= 0) & (targets >= 0) & (sources + counts <= len(operand)) & (targets + counts <= len(output))
    is_valid = (counts == recv_sizes.view(size, -1)) & ((counts == 0) | (fits & (counts > 0)))
    message = "ragged_all_to_all(): expected slices within the operand and the output, and recv_sizes as they are sent"
    torch._assert_async(is_valid.all(), message)

    result = output.clone()
    if operand.numel():
        rows = collectives.all_gather(operand, size, process_group_name)
        sources = sources + torch.arange(size, device=operand.device)[:, None] * len(operand)
        within = torch.arange(len(output), device=operand.device)[:, None, None] - targets
        picked = torch.where((within >= 0) & (within < counts), sources + within, -1).amax((1, 2))
        is_sent = (picked >= 0).view(-1, *(1,) * (output.dim() - 1))
        result = torch.where(is_sent, rows.index_select(0, picked.clamp(0, len(rows) - 1)), output)
    return result if out is None else torch.cat([result], out=out)


class _Works:
    """Several transfers, to wait for as one."""

    def __init__(self, works: Sequence[Any]) -> None:
        self._works = works

    def wait(self, timeout: datetime.timedelta = datetime.timedelta(0)) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def _transfer(op: str, tensors: Sequence[Tensor], peer: int, tag: int) -> Any:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{op}(): expected a list of tensors, got a tensor")
    issue = dist.isend if op == "send" else dist.irecv
    works = [issue(x, peer, tag=tag) for x in tensors]
    return works[0] if len(works) == 1 else _Works(works)


@causes_graph_break
def send(tensors: Sequence[Tensor], dst: int, tag: int) -> Any:
    """Sends to a rank of the default group, and gives the work to `wait()` for."""
    return _transfer("send", tensors, dst, tag)


@causes_graph_break
def recv(tensors: Sequence[Tensor], src: int, tag: int) -> Any:
    """Fills `tensors` from a rank of the default group, and gives the work to `wait()` for."""
    return _transfer("recv", tensors, src, tag)
