"""Compiled graphs that hold collectives."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from helpers import assert_close, counting
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ranks.collectives import data, in_mode, mine
from ranks.disturbance import IS_DISTURBED
from ranks.divergence import await_signal, signal
from ranks.training import batch, make_model, optimizer_of, step_once
from torchtpu import _C


def dispatched_collectives(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def traced(function):
    """As a server traces a whole model. The list has an item for each time that `function` has run."""
    runs = []
    graph = _C.Graph(lambda tensors: runs.append(None) or function(*tensors))
    return lambda *tensors: graph.run(list(tensors)), runs


def summed(x, group=None):
    dist.all_reduce(x := x.clone(), group=group)
    return x


def a_tensor_parallel_step_dispatches_no_collective(rank, size):
    mesh = init_device_mesh("tpu", (size,))
    model = make_model().tpu()
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer, compiled = optimizer_of(model), torch.compile(model, fullgraph=True)
    step_once(compiled, optimizer, *batch(0, device="tpu")).item()
    assert dispatched_collectives(lambda: step_once(compiled, optimizer, *batch(1, device="tpu")).item()) == []
    assert len(dispatched_collectives(lambda: step_once(model, optimizer, *batch(2, device="tpu")).item())) >= 2


def a_ranks_own_numbers_keep_one_launch(rank, size):
    def function(x, total):
        dist.broadcast(shared := x + 1, size - 1)
        total += summed(x[rank] * (rank + 2))
        return [shared]

    (run, runs), total = traced(function), torch.zeros(4, device="tpu")
    for step in range(3):
        x = mine(rank + step, size, 4)
        dist.barrier()
        with counting() as counts:
            assert_close(run(x, total), [data(size - 1 + step, size, 4) + 1])
        assert IS_DISTURBED or counts["launches"] == 1, counts
    assert_close(total, sum(data(r + step, size, 4)[r] * (r + 2) for r in range(size) for step in range(3)))
    assert len(runs) == 1


@in_mode
def draws_host_scalars_and_checks(rank, size):
    def function(x, scale, index):
        total = functional.all_reduce(x * scale + torch.rand_like(x), "sum", dist.group.WORLD)
        return (total * torch.rand_like(x) + scale)[index]

    compiled = torch.compile(function, fullgraph=True)
    for step in range(3):
        arguments, results = (mine(rank, 6), torch.tensor(step + 0.5), torch.tensor([step, 5]).tpu()), []
        for each in (function, compiled):
            torch.manual_seed(step + rank)
            results.append(each(*arguments).cpu())
        assert_close(*results)
    with pytest.raises(IndexError, match=r"index\(\) at .*tracing.py:\d+: expected indices .* got 6"):
        compiled(*arguments[:2], torch.tensor([0, 6]).tpu()).cpu()


def independent_collectives_stay_independent(rank, size):
    groups = [dist.new_group() for _ in range(2)]
    order = [0, 1] if rank else [1, 0]
    run, _ = traced(lambda x: [x * 3, *(summed(x + k, groups[k]) * 2 for k in order), x * 5])
    if rank > 0:
        await_signal("read before the others came")
    first, *sums, last = run(mine(rank, 4))
    assert_close([first, last], [data(rank, 4) * 3, data(rank, 4) * 5])
    signal("read before the others came")
    assert_close(sums, [sum(data(r, 4) + k for r in range(size)) * 2 for k in order])


def a_destroyed_group_is_not_used_again(rank, size):
    groups = [dist.new_group()]
    run, runs = traced(lambda x: [summed(x, groups[-1])])
    assert_close(run(mine(rank, 4)), [sum(data(r, 4) for r in range(size))])
    dist.destroy_process_group(groups[0])
    groups.append(dist.new_group())
    assert_close(run(mine(rank, 4)), [sum(data(r, 4) for r in range(size))])
    assert len(runs) == 2
    dist.destroy_process_group(groups[1])
    groups.append(dist.new_group([rank], use_local_synchronization=True))
    assert run(mine(rank, 4)) is None  # Nothing would tell a trace that a group of one has gone.


def what_needs_the_host_is_not_traced(rank, size):
    for needs_host in (
        dist.barrier,
        lambda: dist.all_reduce(torch.ones(1, device="tpu"), async_op=True).is_completed(),
    ):
        run, _ = traced(lambda x, needs_host=needs_host: [summed(x), needs_host()])
        if rank == 0:  # An attempt that had taken a seat in the group would leave the ranks out of step.
            assert run(mine(rank, 4)) is None

    def function(x):
        return torch.cond(x.sum() < 1e9, lambda x: functional.all_reduce(x, "sum", dist.group.WORLD), torch.neg, (x,))

    assert_close(torch.compile(function)(mine(rank, 4)), sum(data(r, 4) for r in range(size)))


def random_graphs(rank, size, count):
    """Each rank traces the graph or not, as it likes, and all get what the CPU does."""
    groups = {"tpu": [dist.new_group() for _ in range(2)], "cpu": [dist.new_group(backend="gloo")] * 2}

    def function(seed, *inputs):
        draws, values = random.Random(seed), list(inputs)
        for _ in range(12):
            a, b, kind = draws.choice(values), draws.choice(values), draws.randrange(5)
            if kind < 2:
                values.append(summed(a, groups[a.device.type][kind]))
            else:
                values.append(a.add_(rank) if kind == 2 else a - b.flip(0) if kind == 3 else a * (seed + rank))
        return [x.clone() for x in draws.sample(values, 3)]

    for seed in range(count):
        run, _ = traced(lambda *inputs, seed=seed: function(seed, *inputs))
        is_traced = seed % 2 or random.Random(seed + rank).random() < 0.5
        host, device = ([make(rank + k, 4, dtype=torch.int64) for k in range(2)] for make in (data, mine))
        for _ in range(2):
            assert_close(run(*device) if is_traced else function(seed, *device), function(seed, *host))
        assert_close(device, host)
