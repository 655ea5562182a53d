import datetime
import os

import pytest
import torch
import torch.distributed as dist
from helpers import assert_close

from ranks.collectives import data, mine
from ranks.divergence import await_signal, signal


def mismatches(rank, size):
    intact = mine(rank, 3) + 1
    for call, named in (
        (lambda x: dist.all_reduce(x[: 3 + (rank == 0)]), r"all_reduce\(\) of float32\[[34]\]"),
        (lambda x: dist.broadcast(x, 0) if rank else dist.all_reduce(x), "broadcast" if rank else "all_reduce"),
        (lambda x: dist.broadcast(x, min(rank, 1)), "broadcast"),
        (lambda x: dist.all_reduce(x) if rank else dist.barrier(), "all_reduce" if rank else "barrier"),
    ):
        with pytest.raises(dist.DistBackendError, match=rf"{named}.*faults.py:\d+.*mismatch"):
            call(mine(rank, 4)), torch.tpu.synchronize()
    dist.all_reduce(intact)
    assert_close(intact, sum(data(r, 3) + 1 for r in range(size)))


def timeout(rank, size):
    group = dist.new_group()
    group.set_timeout(datetime.timedelta(seconds=1))
    if rank == 0:
        return await_signal("timed out")
    dist.all_reduce(x := mine(rank, 4) + 1, group=group)
    with pytest.raises(dist.DistBackendError, match=r"all_reduce\(\).*within 1000 ms"):
        x.cpu()
    signal("timed out")


def death(rank, size):
    dist.barrier()
    if rank == 1:
        os._exit(7)
    dist.all_reduce(x := mine(rank, 4) + 1)
    with pytest.raises(dist.DistBackendError, match=r"all_reduce\(\).*rank \d has died"):
        x.cpu()
    dist.all_reduce(mine(rank, 4))  # Still pending at exit.


def exit_with_work_pending(rank, size):
    dist.all_reduce(x := mine(rank, 4) + 1)
    if rank == 0:
        assert_close(x, sum(data(r, 4) + 1 for r in range(size)))


def an_unread_error_at_exit(rank, size):
    dist.all_reduce(mine(rank, 4)[torch.tensor([4 * rank]).tpu()])
