"""The process that records one suite, or one rank of it."""

import gc
import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import environment  # noqa: F401
import torch  # noqa: F401

import torchtpu
from emitted.recorder import Recorder

# Imported on demand, since some take seconds.
MODULES = {"workloads": "yardsticks", "sweep": "sample", "shapes": "pytests", "slices": "pytests"}

job = SimpleNamespace(**json.loads(sys.argv[1]))
if job.is_other_tree and not Path(torchtpu.__file__).resolve().is_relative_to(job.tree):
    sys.exit(f"expected the torchtpu of {job.tree}, got {torchtpu.__file__}")
os.environ["TORCH_TPU_CACHE_DIR"] = job.cache
if job.size > 1:
    os.environ.update(RANK=str(job.rank), LOCAL_RANK=str(job.rank), WORLD_SIZE=str(job.size))
    os.environ.update(TORCH_TPU_CPU_DEVICES=str(job.size))
# A tensor that a dead cycle holds is an output of its program, so a collection at a chance moment would change one.
gc.disable()
recorder = Recorder(job)
importlib.import_module(f"emitted.{MODULES.get(job.suite, 'distributed')}").record(recorder)
