"""torch.distributed.checkpoint overwrites an earlier checkpoint as it reads, so invalid tensors are refused before.

An error in planning reaches all ranks, and none of them writes. This can go when it writes to temporary files.
"""

from typing import Any

import torch

from torchtpu import _C
from torchtpu._torch_compat import patches


def _expect_valid(values: list[Any]) -> None:
    on_device = [x for x in values if type(x) in (torch.Tensor, torch.nn.Parameter) and x.device.type == "tpu"]
    for tensor in on_device:
        _C.expect_valid(tensor)
    if on_device:
        _C.raise_failed_assertions()


def apply(module: Any) -> None:
    patches.patch_save_planner(module, _expect_valid)
