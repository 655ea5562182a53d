import datetime
import faulthandler
import gc
import importlib
import json
import os
import sys
import time

import environment  # noqa: F401
import torch
import torch.distributed as dist

from ranks.disturbance import IS_DISTURBED, disturbing
from torchtpu import _C

folder, cases = sys.argv[1], json.loads(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
cache = os.environ.get("CACHE_OF_RANKS", f"{folder}/cache")
os.environ.update(TORCH_TPU_CPU_DEVICES=str(size), TORCH_TPU_CACHE_DIR=cache, SHARED_FOLDER=folder)
torch.accelerator.set_device_index(rank)
store = dist.FileStore(f"{folder}/store", size)
dist.init_process_group(store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=120))
_C.log_shared_launches(True)
if not IS_DISTURBED:
    # Where ranks share cores, a full collection outlasts the engine's patience, and a step that is counted is split.
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)


def assert_all_launched_the_same():
    """A TPU halts if ranks launch different executables together, or the same ones in another order."""
    torch.tpu.synchronize()
    logs = [None] * size
    dist.all_gather_object(logs, _C.take_shared_launches())
    for mine in logs:
        for circle in {circle for circle, _ in mine}:
            assert sum(any(circle == other for other, _ in log) for log in logs) > 1
        for theirs in logs:
            shared = {circle for circle, _ in mine} & {circle for circle, _ in theirs}
            assert [entry for entry in mine if entry[0] in shared] == [entry for entry in theirs if entry[0] in shared]


for name, *arguments in cases:
    faulthandler.dump_traceback_later(300, exit=True)
    module, function = name.split(".")
    torch.manual_seed(0)
    # Elsewhere its delays would split the steps that are counted.
    _C.set_checks_memos(module == "collectives")
    started = time.perf_counter()
    print(name, *arguments, end=" ", flush=True)
    with disturbing(rank, size, (name, arguments)):
        getattr(importlib.import_module(f"ranks.{module}"), function)(rank, size, *arguments)
    assert _C.take_memo_collisions() == []
    if module != "faults":
        assert_all_launched_the_same()
    print(f"{time.perf_counter() - started:.1f} s", flush=True)
