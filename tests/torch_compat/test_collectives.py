"""The functional collectives still take these arguments, and have gradients."""

import torch
import torch.distributed as dist

from torchtpu._torch_compat import collectives


def test_they_run_by_their_groups_name(one_rank):
    x, name = torch.arange(3.0, requires_grad=True), dist.group.WORLD.group_name
    assert collectives.rank_and_size(name) == (0, 1)
    y = collectives.reduce_scatter(collectives.all_gather(x, 1, name) * 2, "sum", 1, name)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 2, 4], [2, 2, 2])
