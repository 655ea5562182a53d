"""Uses of PyTorch that prepare an accelerator if there is one. None has a tpu tensor, so none may start it."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils import benchmark
from torch.utils.data import DataLoader

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
model, x = nn.Linear(4, 2), torch.ones(3, 4)


def train(module, device="cpu"):
    module.zero_grad()
    module(x.to(device)).sum().backward()
    assert [p.grad.unique().tolist() for p in module.parameters()] == [[3], [3]]


def data_parallel():
    train(nn.DataParallel(model))


def pinned_batches():
    batches = list(DataLoader(range(4), 2, num_workers=1, pin_memory=True))
    assert torch.cat(batches).tolist() == [0, 1, 2, 3] and batches[0].is_pinned()


def timing():
    torch.accelerator.synchronize()
    assert benchmark.Timer("x + 1", globals={"x": x}).timeit(2).median > 0


def compiling():
    train(torch.compile(model, backend="aot_eager"))
    assert torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,)).sum() == -12


def gloo():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier(device_ids=[0])
    train(nn.parallel.DistributedDataParallel(nn.Linear(4, 2)))
    average_parameters(model.parameters(), None)
    assert fully_shard(nn.Linear(4, 2))(x).is_cpu
    dist.destroy_process_group()


def masked_attention():
    documents, heads = torch.tensor([0, 0, 1]), torch.arange(3.0).view(1, 1, 3, 1)
    mask = create_block_mask(lambda _b, _h, q, k: documents[q] == documents[k], None, None, 3, 3)
    assert flex_attention(heads * 0, heads, heads, block_mask=mask).flatten().tolist() == [0.5, 0.5, 2]


def checkpoints():
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save({"x": x}, checkpoint_id=folder, no_dist=True)
        checkpoint.load(loaded := {"x": torch.zeros(3, 4)}, checkpoint_id=folder, no_dist=True)
    assert loaded["x"].equal(x)


def forks():
    for device in ("cpu", "tpu"):
        child = torch.multiprocessing.get_context("fork").Process(target=lambda d=device: train(model.to(d), d))
        child.start()
        child.join()
        assert child.exitcode == 0


for use in (data_parallel, pinned_batches, timing, compiling, gloo, masked_attention, checkpoints, forks):
    use()
    with open(f"/proc/{os.getpid()}/maps") as maps:
        assert not torch.tpu.is_initialized() and "pjrt" not in maps.read(), f"{use.__name__} started the device"
