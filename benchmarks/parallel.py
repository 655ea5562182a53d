"""Parallel steps of the small llama beside one rank's and PyTorch's CPU's, and how far transfers overlap with compute.

    torchrun --standalone --nproc-per-node 2 parallel.py [steps] [overlap]

Each rank keeps to a core of its own. Times are the medians of interleaved rounds, on rank 0.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TORCH_TPU_FALLBACK="error")
CORES = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {CORES[int(os.environ["LOCAL_RANK"]) % len(CORES)]})

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import workloads  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

ROUNDS = 15
tpu = torch.get_device_module("tpu")


def compare(runs: dict[str, Callable[[], object]], prepare: Callable[[], object] = lambda: None) -> None:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(3 + ROUNDS):
        for name, run in runs.items():
            dist.barrier()
            prepare()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds[-ROUNDS:]) for name, seconds in times.items()}
    for name, median in medians.items() if dist.get_rank() == 0 else ():
        print(f"{name:55}{median * 1e3:9.1f} ms  {next(iter(medians.values())) / median:6.2f}x", flush=True)


def stepper(way: str, device: str, group: dist.ProcessGroup) -> Callable[[], float]:
    model, (inputs, labels) = workloads.build("llama", "small")
    model.to(device)
    if way == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    elif way == "FSDP2":
        for part in (*model.get_submodule("blocks").children(), model):
            fully_shard(part, mesh=DeviceMesh.from_group(group, device))
    step = workloads.trainer("llama", model, (inputs.to(device), labels.to(device)))
    return lambda: step().item()


def steps() -> None:
    groups = {"cpu": dist.new_group(backend="gloo"), "tpu": dist.new_group()}
    for device, group in groups.items():
        unlinked, ddp, fsdp = (stepper(way, device, group) for way in ("unlinked", "DDP", "FSDP2"))
        compare(
            {
                f"one rank alone on {device}": unlinked if dist.get_rank() == 0 else lambda: None,
                "  each rank on its own, at once": unlinked,
                "  DDP": ddp,
                "  FSDP2": fsdp,
            }
        )

    one = {device: torch.zeros(1).to(device) for device in groups}

    def reduce_and_read(device: str) -> None:
        for _ in range(100):
            dist.all_reduce(one[device].add_(1), dist.ReduceOp.MAX, groups[device])
            one[device].item()

    compare({f"100 tiny all-reduces and reads on {device}": partial(reduce_and_read, device) for device in groups})


def overlap() -> None:
    host = torch.randn(4 << 20)
    ready, square, side = host.to("tpu"), (torch.eye(1024) / 2).to("tpu"), tpu.Stream()
    held = {}

    def compute() -> None:
        held["product"] = torch.linalg.multi_dot([square] * 16)

    def start_computing() -> None:
        compute()
        tpu.current_stream().query()

    def on_side_stream(transfer: Callable[[], object]) -> None:
        with tpu.stream(side):
            transfer()

    for name, transfer in (("download", ready.cpu), ("upload and download", lambda: host.to("tpu").cpu())):
        runs: dict[str, Callable[[], object]] = {f"16 MiB {name} during a launch, default stream": transfer}
        compare(runs | {"  on a side stream": partial(on_side_stream, transfer)}, start_computing)

    def reduce_and_compute(waits: bool) -> None:
        dist.all_reduce(ready, dist.ReduceOp.MAX, async_op=True)
        if waits:
            tpu.synchronize()
        compute()
        tpu.synchronize()

    compare(
        {
            "16 MiB all-reduce, then compute": lambda: reduce_and_compute(waits=True),
            "  both at once": lambda: reduce_and_compute(waits=False),
        }
    )


if __name__ == "__main__":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    for part in sys.argv[1:] or ("steps", "overlap"):
        {"steps": steps, "overlap": overlap}[part]()
    dist.destroy_process_group()
