"""The backend "tpu_dist", on real processes. The cases are in `ranks/`, and one start of the ranks runs several."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import ranks
from helpers import run_command
from torch_features import needs_graphs

COLLECTIVES = ("collectives.reductions", "collectives.movements", "collectives.sends")
STALLS = (
    "divergence.issuer_waits_on_the_host",
    "divergence.read_passes_an_open_collective",
    "divergence.groups_in_opposite_orders",
)
LIBRARIES = (
    "libraries.redistributions",
    "libraries.objects_and_other_groups",
    "libraries.ddp_with_a_hook_and_a_sharded_optimizer",
    "libraries.ddp_with_uneven_inputs",
    "libraries.ddp_with_buffers_is_one_launch",
    "libraries.fsdp_options",
    "libraries.fsdp_with_adamw_clipping_and_checkpointing",
)
TRACES = (
    "tracing.a_tensor_parallel_step_dispatches_no_collective",
    "tracing.a_ranks_own_numbers_keep_one_launch",
    "tracing.independent_collectives_stay_independent",
    "tracing.a_destroyed_group_is_not_used_again",
    "tracing.what_needs_the_host_is_not_traced",
    *(("tracing.draws_host_scalars_and_checks", mode) for mode in ("FUSED", "STRICT", "DEBUG")),
    ("tracing.random_graphs", 12),
)
WAYS = ("training.ddp", "training.fsdp", "training.tensor_parallel", "training.pipeline")


def test_collectives_give_the_right_values_whatever_the_ranks_do_between_them():
    cases = [
        *COLLECTIVES,
        *STALLS,
        "collectives.other_forms",
        "collectives.bad_arguments",
        "collectives.buffers_that_are_written_in_parts",
        "divergence.offsets_and_held_tensors_keep_one_launch",
        "divergence.a_gradient_that_a_borrowed_program_left_out",
        ("divergence.random_programs", 20),
        "divergence.sleeps_compile_a_bounded_number",
        "faults.mismatches",
        "faults.timeout",
        "faults.exit_with_work_pending",
    ]
    ranks.run(3, cases)


def test_the_collectives_of_torch_tpu_ops():
    ranks.run(2, [f"tpu_ops.{name}" for name in ("along_a_dimension", "ragged", "transfers", "meshes_shard_a_tensor")])


@pytest.mark.long
def test_the_collectives_of_torch_tpu_ops_on_more_ranks():
    ranks.run(3, ["tpu_ops.along_a_dimension", "tpu_ops.ragged"])
    ranks.run(8, ["tpu_ops.meshes_shard_a_tensor"])


def test_each_way_to_train_ends_with_the_weights_of_one_process():
    ranks.run(2, [(way, "FUSED", diverges) for way in WAYS for diverges in (False, True)])


def test_the_layers_of_a_deep_model_share_programs_alike_on_all_ranks():
    ranks.run(2, [("training.deep", way) for way in ("ddp", "fsdp")])


def test_a_graph_with_collectives_is_traced_once():
    ranks.run(2, TRACES)


@needs_graphs
def test_a_captured_graph_replays_its_collectives():
    cases = [("collectives", "FUSED"), ("collectives", "DEBUG"), ("training", "ddp"), ("training", "fsdp")]
    ranks.run(2, [*((f"capturing.{name}", way) for name, way in cases), "capturing.groups_and_barriers"])


def test_a_failed_op_on_one_rank_invalidates_what_it_feeds_on_all():
    cases = ("only_what_it_feeds", "a_chain_through_a_broadcast", "a_send", "a_compiled_graph")
    in_each_mode = [(f"late_errors.{case}", mode) for case in cases for mode in ("FUSED", "STRICT")]
    ranks.run(4, [*in_each_mode, "late_errors.across_a_mesh"])


def test_a_failed_step_on_one_rank_reaches_no_checkpoint_and_no_clean_exit():
    steps = [("late_errors.a_failed_step", way) for way in ("ddp", "ddp with views", "fsdp")]
    outputs = ranks.run(2, [*steps, "late_errors.a_sharded_tensor", "faults.an_unread_error_at_exit"], statuses=[1, 1])
    assert all("nothing has raised its error:\nIndexError: index(): " in output for output in outputs)


@pytest.mark.long
def test_training_strictly_compiled_with_options_and_resumed_at_another_size(tmp_path):
    cases = [(way, "STRICT", True) for way in WAYS] + [(way, "FUSED", False, True) for way in WAYS[:3]]
    cases += ["training.ddp_options", "training.fsdp_mixed_precision", ("training.save_while_training", str(tmp_path))]
    cases += [("training.batches_of_different_lengths", way) for way in ("ddp", "fsdp")]
    ranks.run(2, cases)
    ranks.run(4, [("training.resume", str(tmp_path)), ("training.tensor_parallel", "FUSED", False, False, 2)])


@pytest.mark.long
@pytest.mark.parametrize(("size", "mode"), [*itertools.product((2, 3, 4), ("STRICT", "FUSED"))])
def test_all_cases_on_each_size_and_mode(size, mode):
    cases = [(name, mode) for name in (*COLLECTIVES, *STALLS)] + [("divergence.random_programs", 200)]
    for diverges in (False, True):
        cases += [(way, mode, diverges) for way in WAYS] + [(way, mode, diverges, True) for way in WAYS[:3]]
        cases += [("training.fsdp", mode, diverges, False, 25), ("training.pipeline", mode, diverges, "ScheduleGPipe")]
        cases += [("training.tensor_parallel", mode, diverges, False, 2)] * (size == 4)
    ranks.run(size, [*cases, "training.ddp_options"])


@pytest.mark.long
@pytest.mark.parametrize("size", [2, 4])
def test_the_other_parts_of_torch_distributed(size):
    ranks.run(size, LIBRARIES)


def test_a_rank_that_dies_gives_the_others_an_error():
    outputs = ranks.run(3, ["faults.death"], statuses=[1, 7, 1])
    assert all("nothing has raised its error:\nDistBackendError" in output for output in outputs[::2])


@pytest.fixture
def two_hosts():
    """Two network namespaces with a wire between them."""
    names = [f"tt{uuid.uuid4().hex[:8]}{side}" for side in "ab"]
    try:
        for name in names:
            run_command(["ip", "netns", "add", name])
        ends = [["wire", "netns", name] for name in names]
        run_command(["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]])
        for number, name in enumerate(names, 1):
            run_command(["ip", "-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "wire"])
            run_command(["ip", "-n", name, "link", "set", "wire", "up"])
            run_command(["ip", "-n", name, "link", "set", "lo", "up"])
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2")
def test_training_across_two_hosts(two_hosts):
    cases = [(way, mode, diverges) for way in WAYS for mode in ("STRICT", "FUSED") for diverges in (False, True)]
    ranks.run(4, cases, wrap=lambda rank: ["ip", "netns", "exec", two_hosts[rank // 2]], WIRE_BETWEEN_NAMESPACES="wire")


@pytest.mark.long
def test_torchrun_resumes_after_a_kill_with_no_compile(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    here = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    script = [str(Path(ranks.__file__).with_name("restarting.py")), str(tmp_path)]
    done = run_command([*launcher, *here, *script], TORCH_TPU_CACHE_DIR=tmp_path / "cache")
    assert sorted(re.findall(r"rank (\d) resumed at step 3 with 0 compiles", done.stdout)) == ["0", "1"], done.stdout
