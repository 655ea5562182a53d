"""Other parts of `torch.distributed`, as their tutorials use them."""

import copy

import torch
import torch.distributed as dist
from helpers import assert_close, counting
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, randn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ranks.collectives import data, mine
from ranks.disturbance import IS_DISTURBED
from ranks.training import STEPS, batch, make_model, on_cpu, optimizer_of, step_once, train, whole


def redistributions(rank, size):
    mesh, full = init_device_mesh("tpu", (size,)), data(0, 7, 5)
    for source in (Shard(0), Shard(1), Replicate()):
        x = distribute_tensor(full.tpu(), mesh, [source])
        for target in (Shard(0), Shard(1), Replicate()):
            assert_close(x.redistribute(mesh, [target]).full_tensor(), full)
    product = distribute_tensor(full.tpu(), mesh, [Shard(1)]) @ distribute_tensor(full.T.tpu(), mesh, [Shard(0)])
    assert product.placements == (Partial(),)
    assert_close(product.redistribute(mesh, [Shard(0)]).full_tensor(), full @ full.T)
    drawn = randn(size, 64, device_mesh=mesh, placements=[Shard(0)]).full_tensor()
    assert drawn.unique().numel() == drawn.numel()


def objects_and_other_groups(rank, size):
    box = [{"from": rank}]
    dist.broadcast_object_list(box, 1, device=torch.device("tpu", rank))
    assert box == [{"from": 1}]
    dist.gather_object(rank, gathered := [None] * size if rank == 0 else None)
    assert gathered in (None, list(range(size)))
    for backend in ("cpu:gloo,tpu:tpu_dist", "tpu_dist"):
        group = dist.new_group(backend=backend)
        for x in (data(rank, 3), mine(rank, 3)):
            dist.all_reduce(x, group=group)
            assert_close(x, sum(data(r, 3) for r in range(size)))
        dist.barrier(group)
        dist.destroy_process_group(group)


def ddp_with_a_hook_and_a_sharded_optimizer(rank, size):
    model = make_model()
    expected, parallel = on_cpu(model), DistributedDataParallel(model.tpu(), device_ids=[rank])
    parallel.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer = ZeroRedundancyOptimizer(parallel.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    for step in range(STEPS):
        step_once(parallel, optimizer, *batch(step, rank, size, "tpu"))
    assert_close(whole(model), expected)


def ddp_with_uneven_inputs(rank, size):
    ends = []
    for device, group in (("tpu", None), ("cpu", dist.new_group(backend="gloo"))):
        model = make_model().to(device)
        parallel, optimizer = DistributedDataParallel(model, process_group=group), optimizer_of(model)
        with Join([parallel]):
            for step in range(2 + rank):
                step_once(parallel, optimizer, *batch(step, rank, size, device))
        ends.append(whole(model))
    assert_close(*ends)


def ddp_with_buffers_is_one_launch(rank, size):
    model = nn.Sequential(make_model(), nn.BatchNorm1d(12), nn.Dropout()).tpu()
    train(DistributedDataParallel(model), rank, rank, size, diverges=False)


def fsdp_options(rank, size):
    start = make_model()
    expected = on_cpu(start)
    replicated = init_device_mesh("tpu", (2, size // 2), mesh_dim_names=("replicas", "shards"))
    for options in ({"offload_policy": CPUOffloadPolicy()}, {"reshard_after_forward": False}, {"mesh": replicated}):
        model = copy.deepcopy(start)
        for part in (*model, model):
            fully_shard(part, **options)
        train(model, rank, rank, size, diverges=False, is_steady="offload_policy" not in options)
        assert_close(whole(model), expected)


def fsdp_with_adamw_clipping_and_checkpointing(rank, size):
    ends = []
    for place in ((), (rank, size, "tpu")):
        model = make_model()
        for part in model if place else ():
            fully_shard(part)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
        for step in range(STEPS):
            dist.barrier()
            with counting() as counts:
                x, y = batch(step, *place)
                for part in model:
                    x = checkpoint(part, x, use_reentrant=False)
                (loss := nn.functional.mse_loss(x, y)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
                loss.item()
        ends.append(whole(model))
    assert IS_DISTURBED or counts["launches"] == 1, counts
    assert IS_DISTURBED or counts["compiles"] + counts["loads"] == 0, counts
    assert_close(*ends)
