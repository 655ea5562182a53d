"""`torch.tpu.distributed`: what scripts for Google's torch_tpu call around `torch.distributed`."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtpu._targets import aot, chips, meshes, platforms
from torchtpu._torch_compat import causes_graph_break
from torchtpu.tpu._left_out import refusal

__all__ = ["set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]

__getattr__ = refusal("torch.tpu.distributed")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def spmd_safe(func: _Function) -> _Function:
    """Gives `func` as it is. Collectives join the program around them whenever the ranks find theirs to be equal."""
    if not callable(func):
        raise TypeError(f"spmd_safe(): expected a function, got {type(func).__name__}")
    return func


def _wiring() -> tuple[chips.Grid | None, int]:
    """The grid of the slice's chips, if it has one, and the devices of each."""
    if target := aot.rehearsed:
        return chips.kind_of(target.generation).grid(target.chips), target.generation.devices_per_chip
    layout = platforms.current().layout
    return (layout.grid, layout.host.kind.devices_per_chip) if layout else (None, 1)


@causes_graph_break
def topology_aware_mesh(
    mesh_shape: Sequence[int],
    *,
    dcn_mesh_shape: Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
) -> torch.Tensor:
    """The world's ranks for a `DeviceMesh`, with each axis along the chips' links and the last one best placed.

    A side of the grid is split between axes wherever the shape calls for it. With `contiguous_submeshes` the ranks are
    in order, which keeps each host's together.
    """
    if not dist.is_initialized():
        raise RuntimeError("topology_aware_mesh(): call torch.distributed.init_process_group() first")
    shape, size = tuple(map(operator.index, mesh_shape)), dist.get_world_size()
    if min(shape, default=0) < 1 or math.prod(shape) != size:
        raise ValueError(f"topology_aware_mesh(): expected a shape of {size} ranks, got {shape}")
    if dcn_mesh_shape is not None and tuple(dcn_mesh_shape) != (1,) * len(shape):
        raise ValueError(
            f"topology_aware_mesh(): a world is one slice, so expected a dcn_mesh_shape of {(1,) * len(shape)}, "
            f"got {tuple(dcn_mesh_shape)}"
        )
    grid, devices_per_chip = _wiring()
    if contiguous_submeshes or not grid or math.prod(grid) * devices_per_chip != size:
        return torch.arange(size, device="cpu").view(shape)
    from torchtpu._torch_compat import collectives

    collectives.patch_mesh_flattening()
    return meshes.arrange(grid, devices_per_chip, shape)


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """Prepares a parent for starting its ranks, and changes no variable that is set.

    The ranks derive libtpu's variables themselves. What is left is to tell several hosts where to meet, and the CPU
    plugin how many devices to show.
    """
    if any(count is not None and count < 1 for count in (nnodes, nproc_per_node)):
        raise ValueError(f"set_tpu_launch_env(): expected counts of at least 1, got {nnodes=} and {nproc_per_node=}")
    hosts = [host.strip() for host in os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if host.strip()]
    if nnodes not in (None, max(len(hosts), 1)):
        raise ValueError(f"set_tpu_launch_env(): expected {nnodes} hosts in TPU_WORKER_HOSTNAMES, got {hosts}")
    wanted = {"TORCH_TPU_CPU_DEVICES": str(nproc_per_node)} if nproc_per_node else {}
    if len(hosts) > 1:
        names = "NODE_RANK", "JOB_COMPLETION_INDEX", "TPU_WORKER_ID"
        if not (node := next(filter(None, map(os.environ.get, names)), None)):
            raise ValueError(f"set_tpu_launch_env(): expected this host's number in one of {', '.join(names)}")
        wanted |= {"NNODES": str(len(hosts)), "NODE_RANK": node, "MASTER_ADDR": hosts[0], "MASTER_PORT": "29500"}
    os.environ.update({name: value for name, value in wanted.items() if name not in os.environ})
