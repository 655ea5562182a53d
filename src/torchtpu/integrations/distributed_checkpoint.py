"""torch.distributed.checkpoint overwrites an earlier checkpoint as it reads, so invalid tensors are refused before.

An error in planning reaches all ranks, and none of them writes. This can go when it writes drafts.
"""

import functools
from typing import Any

import torch

from torchtpu import _C


def apply(module: Any) -> None:
    theirs = module.DefaultSavePlanner.create_local_plan

    @functools.wraps(theirs)
    def create_local_plan(self: Any) -> Any:
        plan = theirs(self)
        # The plan that is returned has no items if it is the same as the last.
        shards = [self.lookup_object(item.index) for item in self.plan.items]
        on_device = [x for x in shards if type(x) in (torch.Tensor, torch.nn.Parameter) and x.device.type == "tpu"]
        for tensor in on_device:
            _C.expect_valid(tensor)
        if on_device:
            _C.raise_failed_assertions()
        return plan

    module.DefaultSavePlanner.create_local_plan = create_local_plan
