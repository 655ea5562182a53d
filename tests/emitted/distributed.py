"""The cases of `test_distributed.py`: on real ranks for the CPU plugin, and as rank 0 of a slice for a TPU.

Left out, because their programs depend on which rank comes first: those that stall, sleep or wait for a signal, those
whose ranks diverge, and the faults.
"""

import datetime
import functools
import importlib
import os
import re
from unittest import mock

import ranks.disturbance
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

_MODES = ("FUSED", "STRICT")
_WAYS = ("training.ddp", "training.fsdp", "training.tensor_parallel", "training.pipeline")
_COLLECTIVES = [
    *((f"collectives.{name}", "FUSED") for name in ("reductions", "movements", "sends")),
    ("collectives.buffers_that_are_written_in_parts",),
    ("divergence.offsets_and_held_tensors_keep_one_launch",),
]
_TRAINING = [
    *((way, mode) for way in _WAYS for mode in _MODES),
    *((way, "FUSED", False, True) for way in _WAYS[:3]),
    ("training.ddp_options",),
    ("training.fsdp_mixed_precision",),
    *(("training.batches_of_different_lengths", way) for way in ("ddp", "fsdp")),
    ("libraries.redistributions",),
    ("libraries.ddp_with_buffers_is_one_launch",),
    ("libraries.fsdp_with_adamw_clipping_and_checkpointing",),
    ("tracing.a_ranks_own_numbers_keep_one_launch",),
    *(("tracing.draws_host_scalars_and_checks", mode) for mode in _MODES),
]
_LATE_ERRORS = [
    *(
        (f"late_errors.{name}", mode)
        for name in ("only_what_it_feeds", "a_chain_through_a_broadcast", "a_send")
        for mode in _MODES
    ),
    ("late_errors.across_a_mesh",),
]
_MESH = ("training.tensor_parallel", "FUSED", False, False, 2)

_ON_RANKS = {2: _TRAINING, 3: [*_COLLECTIVES, ("collectives.other_forms",)], 4: [*_LATE_ERRORS, _MESH]}
# A pipeline's stages learn their shapes from each other, which one rank alone cannot play.
_ON_A_SLICE = [case for case in (*_COLLECTIVES, *_TRAINING, _MESH) if case[0] != "training.pipeline"]
_END_BY_ASSERTING_VALUES = ("fsdp_mixed_precision", "redistributions")

_MOST_RUNS = 8
_DONATION = re.compile(r" \{tf\.aliasing_output = \d+ : i32\}")


def record(recorder):
    # A stall changes the counts that the cases assert, and so does a rehearsal. This has them look at values only.
    ranks.disturbance.IS_DISTURBED = True
    (_record_ranks if recorder.job.size > 1 else _record_slice)(recorder)


def _selected(recorder, platform, cases, rank, size):
    for name, *arguments in cases:
        if recorder.wants(case := "/".join([platform, name, *map(str, arguments)])):
            module, function = name.split(".")
            function = getattr(importlib.import_module(f"ranks.{module}"), function)
            torch.compiler.reset()
            yield case, functools.partial(function, rank, size, *arguments)


def _record_ranks(recorder):
    job = recorder.job
    os.environ["SHARED_FOLDER"] = job.folder
    torch.accelerator.set_device_index(job.rank)
    store = dist.FileStore(f"{job.folder}/store", job.size)
    dist.init_process_group(store=store, rank=job.rank, world_size=job.size, timeout=datetime.timedelta(seconds=120))
    for case, function in _selected(recorder, "cpu", _ON_RANKS[job.size], job.rank, job.size):
        # In Strict mode, whether a collective's input is donated varies from run to run with no stall at all.
        texts, failure = _run_until_repeated(recorder, function, keeps_donations="STRICT" not in case)
        if job.rank == 0:
            recorder.save(case, texts, failure)


def _run_until_repeated(recorder, function, keeps_donations):
    """Gives the programs of all ranks, once two runs have had the same.

    A rank that stalls on a busy host has its step cut into other programs, at a place that is chance.
    """
    seen = []
    while len(seen) < _MOST_RUNS:
        dist.all_gather_object(results := [None] * recorder.job.size, recorder.run(function))
        texts, failure = set().union(*(texts for texts, _ in results)), "".join(failure for _, failure in results)
        if not keeps_donations:
            texts = {_DONATION.sub("", text) for text in texts}
        print(f"run {len(seen) + 1} had {len(texts)} programs", flush=True)
        if failure or texts in seen:
            return texts, failure
        seen.append(texts)
    return set(), f"no two of {_MOST_RUNS} runs had the same programs\n"


def _record_slice(recorder):
    def read(actual, *_expected, **_options):
        tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)

    def join_and_run(function):
        dist.init_process_group()
        try:
            function()
        except AssertionError:
            if function.func.__name__ not in _END_BY_ASSERTING_VALUES:
                raise

    # What the other ranks send is made up, so results are read, as the cases would, but not judged.
    with mock.patch.object(torch.testing, "assert_close", read):
        for case, function in _selected(recorder, "tpu", _ON_A_SLICE, rank=0, size=4):
            recorder.save(case, *recorder.run(functools.partial(join_and_run, function), "v5e-4"))
