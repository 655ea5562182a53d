"""accelerate has no distributed type for the device, so each rank would train alone. This can go when it has one."""

import functools
import os
from typing import Any

import torch

from torchtpu._distributed import process_group

VERSIONS = ("1.16",)


def _refuse_lone_ranks(state: Any) -> None:
    """It needs only public names, so it holds even for a version that the rest does not fit."""
    initialize = state.__init__

    @functools.wraps(initialize)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        ranks = int(os.environ.get("WORLD_SIZE") or 1)
        if self.device.type == "tpu" and self.num_processes == 1 < ranks:
            vars(self).clear()  # All instances share it, and a second one would find it ready.
            raise RuntimeError(f"accelerate sees one of the {ranks} ranks, so each would train alone")

    state.__init__ = checked


def apply(module: Any) -> None:
    state, kinds = module.PartialState, module.DistributedType
    _refuse_lone_ranks(state)
    prepare_backend, set_device = state._prepare_backend, state.set_device

    def prepare_ours(self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None) -> Any:
        chosen = prepare_backend(self, cpu, sagemaker_dp, backend)
        is_a_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if chosen[1] != kinds.NO or cpu or not is_a_rank or self.default_device.type != "tpu":
            return chosen
        return backend or process_group.NAME, kinds.MULTI_GPU  # To accelerate, that means plain torch.distributed.

    def set_ours(self: Any) -> None:
        if self.device is None and self.distributed_type == kinds.MULTI_GPU and self.default_device.type == "tpu":
            self.device = torch.device("tpu", self.local_process_index % torch.accelerator.device_count())
            torch.accelerator.set_device_index(self.device)
        set_device(self)

    state._prepare_backend, state.set_device = prepare_ours, set_ours
