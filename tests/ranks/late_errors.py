import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from helpers import assert_close
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ranks.collectives import data, mine


def picked(rank, fails):
    return mine(rank, 4)[torch.tensor([0, 9 if fails else 1]).tpu()]


def assert_invalid(x, is_relayed):
    for _ in range(2):
        with pytest.raises(IndexError, match=r"(?s)index\(\).*got 9.*late_errors.py:\d+") as raised:
            x.cpu()
        assert ("It failed on rank 1" in str(raised.value)) == is_relayed


def only_what_it_feeds(rank, size, mode):
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode]):
        bad, good, reduced = picked(rank, rank == 1), picked(rank, False), picked(rank, rank == 1)
        dist.all_reduce(bad)
        dist.all_reduce(good)
        assert_invalid(bad, is_relayed=rank != 1)
        assert_close(good, sum(data(r, 4)[:2] for r in range(size)))

        dist.reduce(reduced, 0)
        if rank > 1:
            assert_close(reduced, data(rank, 4)[:2])
            with pytest.raises(IndexError, match="on rank 1"):
                torch.tpu.synchronize()
        else:
            assert_invalid(reduced, is_relayed=rank != 1)

        # A broadcast overwrites, whatever the other ranks held.
        if rank == 0:
            bad.fill_(3)
        dist.broadcast(bad, 0)
        assert bad.tolist() == [3, 3]


def a_chain_through_a_broadcast(rank, size, mode):
    """Rank 0 learns that its input to the broadcast is invalid only from what rank 1 tells of the collective before."""
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode]):
        dist.all_reduce(first := picked(rank, rank == 1))
        dist.broadcast(second := first * 2, 0)
        assert_invalid(first, is_relayed=rank != 1)
        assert_invalid(second, is_relayed=True)


def a_send(rank, size, mode):
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode]):
        x = picked(rank, rank == 1)
        if rank > 1:
            return assert_close(x, data(rank, 4)[:2])
        dist.send(x, 0) if rank else dist.recv(x, 1)
        assert_invalid(x, is_relayed=rank == 0)


def a_compiled_graph(rank, size, mode):
    @torch.compile(fullgraph=True)
    def function(x, index):
        return [functional.all_reduce(part, "sum", dist.group.WORLD) * 2 for part in (x[index], x + 1)]

    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode]):
        bad, good = function(mine(rank, 4), torch.tensor([9 if rank == 1 else 0]).tpu())
        assert_invalid(bad, is_relayed=rank != 1)
        assert_close(good, sum(data(r, 4) + 1 for r in range(size)) * 2)


def across_a_mesh(rank, size):
    mesh = dist.init_device_mesh("tpu", (2, size // 2))
    bad, good = picked(rank, rank == 1), picked(rank, False)
    for axis in range(2):
        for x in (bad, good):
            dist.all_reduce(x, group=mesh.get_group(axis))
    assert_invalid(bad, is_relayed=rank != 1)
    assert_close(good, sum(data(r, 4)[:2] for r in range(size)))


def a_sharded_tensor(rank, size):
    """As FSDP1 saves its parameters."""
    folder = Path(os.environ["SHARED_FOLDER"], "sharded")

    def state(fails):
        shard = Shard.from_tensor_and_offsets(picked(rank, fails), [2 * rank], rank)
        return {"x": init_from_local_shards([shard], 2 * size)}

    dcp.save(state(False), checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match="got 9"):
        dcp.save(state(rank == 1), checkpoint_id=folder)
    dcp.load(loaded := {"x": torch.empty(2 * size)}, checkpoint_id=folder)
    assert_close(loaded["x"], torch.cat([data(r, 4)[:2] for r in range(size)]))


def a_failed_step(rank, size, way):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 2)).tpu()
    if way == "fsdp":
        wrapped = fully_shard(model)
    else:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=way == "ddp with views")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    folder = Path(os.environ["SHARED_FOLDER"], way)

    def step(last_id):
        optimizer.zero_grad()
        wrapped(torch.tensor([0, last_id]).tpu()).sum().backward()
        optimizer.step()

    def weights():
        return [getattr(x, "_local_tensor", x).detach().cpu() for x in model.parameters()]

    for _ in range(3):
        step(1)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    saved = weights()
    step(1)
    expected = weights()

    step(4 if rank == 1 else 1)
    with pytest.raises(IndexError, match=r"embedding\(\).*got 4"):
        torch.save(model.state_dict(), folder / f"{rank}.pt")
    assert not (folder / f"{rank}.pt").exists()
    with pytest.raises(dcp.CheckpointException, match="got 4"):
        dcp.save(model.state_dict(), checkpoint_id=folder)

    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert_close(weights(), saved)
    step(1)
    assert_close(weights(), expected)
