"""A script for torchrun, in which one rank is killed during the first attempt."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_close
from torch.distributed.checkpoint.state_dict import set_state_dict

from ranks.training import batch, make_model, on_cpu, sharded, state_of, step_once, whole

SAVED_AT, KILLED_AT, STEPS = 3, 5, 7

torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group()
rank, size, folder = dist.get_rank(), dist.get_world_size(), Path(sys.argv[1], "checkpoint")
model, optimizer = sharded(hidden=24)
state, first = state_of(model, optimizer), SAVED_AT * folder.exists()
if first:
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
del state
for step in range(first, STEPS):
    if step == SAVED_AT and not first:
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    if step == KILLED_AT and not first and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    step_once(model, optimizer, *batch(step, rank, size, "tpu")).item()
compiles = torch.tpu.stats()["compiles"]
assert_close(whole(model), on_cpu(make_model(), STEPS))
print(f"rank {rank} resumed at step {first} with {compiles} compiles\n", end="")
