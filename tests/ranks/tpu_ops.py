"""The collectives of torch.tpu.ops, against what the ranks' inputs say that they must give."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from helpers import assert_close, counting
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

from ranks.collectives import data, mine
from torchtpu._targets import meshes

ops = torch.tpu.ops


def along_a_dimension(rank, size):
    shape = size, 2 * size, size
    parts = [data(other, *shape) for other in range(size)]
    folds = {"sum": sum(parts), "avg": sum(parts) / size, "max": functools.reduce(torch.maximum, parts)}
    x = mine(rank, *shape)
    pairs = [(ops.all_gather_dim(x, dim), torch.cat(parts, dim)) for dim in (0, 1, -1)]
    for dim, (name, whole) in itertools.product((0, 1, -1), folds.items()):
        pairs.append((ops.reduce_scatter_dim(x, dim, dist.group.WORLD, name), whole.chunk(size, dim)[rank]))
    torch.tpu.synchronize()
    for actual, expected in pairs:
        assert_close(actual, expected)
        assert actual.is_contiguous()
    with pytest.raises(ValueError, match="divides among"):
        ops.reduce_scatter_dim(mine(rank, size + 1), 0)
    with pytest.raises(IndexError, match="expected a dimension"):
        ops.all_gather_dim(x, 3)

    @torch.tpu.distributed.spmd_safe
    def there_and_back(x, weight):
        return ops.reduce_scatter_dim(ops.all_gather_dim(x, 1) * weight, 1)

    weight = sum(data(other, 2, 3 * size) for other in range(size)).chunk(size, 1)[rank]
    for function in (there_and_back, torch.compile(there_and_back, fullgraph=True)):
        x = mine(rank, 2, 3).requires_grad_()
        y = function(x, mine(rank, 2, 3 * size))
        y.sum().backward()
        torch.tpu.synchronize()
        assert_close((y, x.grad), (data(rank, 2, 3) * weight, weight))


def ragged(rank, size):
    name, compiled = dist.group.WORLD.group_name, torch.compile(ops.ragged_all_to_all, fullgraph=True, dynamic=False)
    for function, slices in ((ops.ragged_all_to_all, 2), (ops.ragged_all_to_all, 1), (compiled, 1)):
        for turn in range(3):
            # By sender, receiver and slice. The sources may overlap, and each slice has a place of its own.
            counts, sources = torch.randint(0, 4, (2, size, size, slices))
            targets = (3 * torch.randperm(size * slices)).view(size, 1, slices).expand(-1, size, -1)
            operands = [data(other, 6, 2).requires_grad_() for other in range(size)]
            results = [torch.full((3 * size * slices + 1, 2), 9.0) for _ in range(size)]
            for at in itertools.product(range(size), range(size), range(slices)):
                results[at[1]][targets[at] : targets[at] + counts[at]] = operands[at[0]][sources[at] :][: counts[at]]
            sum(result.square().sum() * (other + 1) for other, result in enumerate(results)).backward()

            x, output = mine(rank, 6, 2).requires_grad_(), torch.full_like(results[0], 9).tpu()
            lists = [y.flatten().int().tpu() for y in (sources[rank], counts[rank], targets[rank], counts[:, rank])]
            weight = torch.tensor(rank + 1.0).tpu()
            with counting() as added:
                result = function(x, output, *lists, name)
                (result.square().sum() * weight).backward()
                torch.tpu.synchronize()
            assert added["host_reads"] == 0 and (turn < 2 or added["compiles"] == 0)
            assert_close((result, x.grad), (results[rank], operands[rank].grad))
            assert_close(output, torch.full_like(results[0], 9))
    out = torch.empty_like(output)
    assert ops.ragged_all_to_all(x.detach(), output, *lists, name, out=out) is out
    assert_close(out, results[rank])
    ops.ragged_all_to_all(x.detach(), output, *lists[:3], lists[3] + 1, name)
    with pytest.raises(RuntimeError, match="recv_sizes as they are sent"):
        torch.tpu.synchronize()


def transfers(rank, size):
    for count in (1, 2):
        if rank == 0:
            work = ops.send([mine(i, 3) for i in range(count)], 1, 7)
            assert work.wait()
        elif rank == 1:
            received = [torch.empty(3, device="tpu") for _ in range(count)]
            work = ops.recv(received, 0, 7)
            assert work.wait()
            assert_close(received, [data(i, 3) for i in range(count)])
            assert work.is_completed()


def meshes_shard_a_tensor(rank, size):
    """The second mesh is one for a grid of chips, on which the ranks are not in order."""
    plain = torch.tpu.distributed.topology_aware_mesh((2, size // 2))
    assert plain.flatten().tolist() == list(range(size))
    whole = torch.arange(64.0).view(8, 8)
    for ranks in (plain, meshes.arrange((size // 2, 2, 1), 1, (size // 2, 2))):
        sharded = distribute_tensor(whole.tpu(), DeviceMesh("tpu", ranks), [Shard(0), Shard(1)], src_data_rank=None)
        assert_close(sharded.full_tensor(), whole)
