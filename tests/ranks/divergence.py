"""Ranks that do different things between their collectives."""

import datetime
import os
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import assert_close, counting

from ranks.collectives import data, in_mode, mine
from ranks.disturbance import IS_DISTURBED


def signal(name):
    Path(os.environ["SHARED_FOLDER"], name).touch()


def await_signal(name):
    deadline = time.monotonic() + 60
    while not Path(os.environ["SHARED_FOLDER"], name).exists():
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.01)


@in_mode
def issuer_waits_on_the_host(rank, size):
    name = f"done {torch.tpu.eager_mode}"
    dist.all_reduce(x := mine(rank, 4) * 2, async_op=True)
    if rank == 0:
        await_signal(name)
    assert_close(x, sum(data(r, 4) * 2 for r in range(size)))
    signal(name)


@in_mode
def read_passes_an_open_collective(rank, size):
    name = f"read {torch.tpu.eager_mode}"
    if rank > 0:
        await_signal(name)
    work = dist.all_reduce(x := mine(rank, 4), async_op=True)
    assert_close(mine(rank, 3) + 1, data(rank, 3) + 1)
    assert rank > 0 or not work.is_completed()
    signal(name)
    work.wait(datetime.timedelta(seconds=100))
    assert_close(x, sum(data(r, 4) for r in range(size)))


@in_mode
def groups_in_opposite_orders(rank, size):
    pairs = [(dist.new_group(), mine(rank, 3) + k) for k in range(2)]
    for group, x in pairs[:: 1 if rank else -1]:
        dist.all_reduce(x, group=group, async_op=True)
    for k, (_, x) in enumerate(pairs):
        assert_close(x, sum(data(r, 3) + k for r in range(size)))


def offsets_and_held_tensors_keep_one_launch(rank, size):
    rows = mine(0, size, 8)
    for step in range(4):
        dist.barrier()
        with counting() as counts:
            doubled = rows[rank] * 2
            dist.all_reduce(x := doubled + 1)
            kept, doubled = doubled if rank == 0 else None, None
            assert_close(x, (data(0, size, 8) * 2 + 1).sum(0))
        assert IS_DISTURBED or counts["launches"] == 1
        assert IS_DISTURBED or step == 0 or counts["compiles"] + counts["loads"] == 0
        assert_close(kept, data(0, size, 8)[0] * 2 if rank == 0 else None)


def random_programs(rank, size, count):
    """All draw the same collectives, on overlapping groups, and each its own work, reads and modes between them."""
    lists = [list(range(size)), *(list(range(k, size, 2)) for k in range(2)), [0, 1], [size - 2, size - 1]]
    groups = [(ranks, dist.new_group(ranks)) for ranks in lists]
    for seed in range(count):
        shared, own = random.Random(seed), random.Random(seed * size + rank)
        expected, x = [data(r, 4, dtype=torch.int32) for r in range(size)], mine(rank, 4, dtype=torch.int32)
        noise = shared.choice([0, 0.1, 0.5])
        for _ in range(6):
            (ranks, group), kind = shared.choice(groups), shared.randrange(3)
            before = list(expected)
            for r in ranks:
                others = sum(before[k] for k in ranks), before[ranks[0]], before[ranks[ranks.index(r) - 1]]
                expected[r] = others[kind]
            if rank in ranks and kind == 0:
                dist.all_reduce(x, group=group)
            elif rank in ranks and kind == 1:
                dist.broadcast(x, ranks[0], group=group)
            elif rank in ranks and len(ranks) > 1:
                dist.isend(x, ranks[(ranks.index(rank) + 1) % len(ranks)], group=group)
                dist.recv(x, ranks[ranks.index(rank) - 1], group=group)
            x, expected = x + 1, [y + 1 for y in expected]
            if own.random() < noise:
                own.choice([lambda x=x, y=expected[rank]: assert_close(x, y), torch.tpu.current_stream().query])()
        assert_close(x, expected[rank])


def sleeps_compile_a_bounded_number(rank, size):
    chance, counts = random.Random(0), []
    for _ in range(14):
        with counting() as added:
            x, pause = mine(rank, 4), chance.randrange(3)
            for k in range(3):
                dist.all_reduce(x := x.tanh() + k)
                time.sleep(0.5 if rank == 0 and k == pause else 0)
            x.cpu()
        counts.append(added["compiles"] + added["loads"])
    assert IS_DISTURBED or sum(counts) <= 10, counts
    assert IS_DISTURBED or sum(counts[-5:]) == 0, counts


def a_gradient_that_a_borrowed_program_left_out(rank, size):
    """It is computed again by the rank that reads it, which must repeat no collective to get it."""
    for has_collective, reads in ((False, True), (False, False), (True, True)):
        weight = mine(0, 4).requires_grad_()
        optimizer, expected = torch.optim.SGD([weight], lr=1.0), data(0, 4)
        for step in range(12):
            is_curious, x = rank == 0 and step == 11, mine(rank + step, 4)
            dist.barrier()
            with counting() as counts:
                (loss := (weight * x * 2).sum()).backward()
                if has_collective:
                    dist.all_reduce(weight.grad)
                optimizer.step()
                gradient = weight.grad if is_curious else None
                optimizer.zero_grad()
                loss.item()
            expected -= (change := sum(data(r + step, 4) * 2 for r in (range(size) if has_collective else [rank])))
        with counting() as later:
            if is_curious and reads:
                assert_close(gradient, change)
        # Only a step without collectives borrows. One with them gives what any rank holds, in a program of its own.
        assert IS_DISTURBED or later["launches"] == (is_curious and reads and not has_collective), later
        assert IS_DISTURBED or counts["launches"] == 1, counts
        assert_close(weight.detach(), expected)
        dist.all_reduce(total := gradient if is_curious else torch.zeros(4, device="tpu"))
        assert_close(total, change if has_collective else data(11, 4) * 2)
