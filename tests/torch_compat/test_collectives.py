"""The functional collectives still take these arguments, and have gradients."""

import pytest
import torch
import torch.distributed as dist
from chipless import recording_for

from torchtpu._torch_compat import collectives


def test_they_run_by_their_groups_name(one_rank):
    x, name = torch.arange(3.0, requires_grad=True), dist.group.WORLD.group_name
    assert collectives.rank_and_size(name) == (0, 1)
    y = collectives.reduce_scatter(collectives.all_gather(x, 1, name) * 2, "sum", 1, name)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 2, 4], [2, 2, 2])


def test_a_mesh_is_flattened_only_in_its_groups_order():
    collectives.patch_mesh_flattening()
    with recording_for("v5e-4"):
        dist.init_process_group()
        plain, permuted = (
            dist.DeviceMesh("tpu", ranks, mesh_dim_names=names)
            for ranks, names in (([[0, 1], [2, 3]], ("a", "b")), ([[0, 2], [1, 3]], ("c", "d")))
        )
        assert plain._flatten().mesh.tolist() == [0, 1, 2, 3]
        with pytest.raises(ValueError, match="contiguous_submeshes"):
            permuted._flatten()
        unguarded = dist.DeviceMesh._flatten.__wrapped__(permuted)
        assert unguarded.mesh.tolist() != dist.get_process_group_ranks(unguarded.get_group())
