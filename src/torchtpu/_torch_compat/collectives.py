"""Functional collectives, which compile and have gradients but change names between versions, and their meshes."""

import functools
from typing import Any

import torch
import torch.distributed as dist

# It gives the ops their fake kernels and their gradients.
import torch.distributed._functional_collectives
from torch import Tensor

from torchtpu._torch_compat import assume_constant_result

_ops = torch.ops._c10d_functional


def all_gather(x: Tensor, size: int, group_name: str) -> Tensor:
    """The ranks' tensors, joined along their first dimension."""
    return _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), size, group_name))


def reduce_scatter(x: Tensor, reduction: str, size: int, group_name: str) -> Tensor:
    """This rank's part, along the first dimension, of the ranks' tensors reduced."""
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(x.contiguous(), reduction, size, group_name))


@assume_constant_result
def rank_and_size(group_name: str) -> tuple[int, int]:
    group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    return group.rank(), group.size()


@functools.cache
def patch_mesh_flattening() -> None:
    """A process group sorts its ranks, so over a flattened mesh in another order DTensor would join shards wrongly."""
    flatten = dist.DeviceMesh._flatten

    @functools.wraps(flatten)
    def flatten_in_order(self: dist.DeviceMesh, *args: Any, **kwargs: Any) -> dist.DeviceMesh:
        if (ranks := self.mesh.flatten().tolist()) != sorted(ranks):
            raise ValueError(
                f"expected the ranks of a mesh that is flattened to rise, got {ranks}. Pass contiguous_submeshes=True "
                "to topology_aware_mesh()"
            )
        return flatten(self, *args, **kwargs)

    dist.DeviceMesh._flatten = flatten_in_order  # type: ignore[method-assign]
