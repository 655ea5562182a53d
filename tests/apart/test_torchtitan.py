"""TorchTitan's own trainer, unmodified. `make test-torchtitan` runs this in an environment of its own."""

import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
from helpers import assert_close, rehearsed_programs, run_on_two_ranks, run_torchtpu
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchtitan import train

STEPS = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("titan")
    lines = (Path(__file__).parents[2] / "examples" / "lighthouse.txt").read_text().split("\n\n")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, vocab_size=1000, special_tokens=["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines * 200))
    return folder


def arguments(folder, name, options):
    common = {"model.name": "llama3", "model.hf_assets_path": folder, "job.dump_folder": folder / name}
    common |= {"training.dataset": "c4_test", "training.dataset_path": folder / "data", "metrics.log_freq": 1}
    return [train.__file__, *(f"--{key}={value}" for key, value in (common | options).items())]


def losses(folder, name, options):
    small = {"model.flavor": "debugmodel", "training.seq_len": 64, "training.local_batch_size": 2, "debug.seed": 0}
    small |= {"training.steps": STEPS, "lr_scheduler.warmup_steps": 2, "checkpoint.interval": STEPS // 2}
    command = [*arguments(folder, name, small | options), "--checkpoint.enable", "--checkpoint.no-last-save-model-only"]
    done = run_on_two_ranks(
        *command, TORCH_TPU_FALLBACK="error", TORCH_TPU_CACHE_DIR=folder / "cache", HF_HUB_OFFLINE=1
    )
    return {int(step): float(x) for step, x in re.findall(r"step: +(\d+) .*?loss: +([\d.]+)", done.stdout)}


def weights(folder):
    dcp_to_torch_save(folder / "checkpoint" / f"step-{STEPS}", folder / "whole.pt")
    return {key: x for key, x in torch.load(folder / "whole.pt", weights_only=False).items() if key.endswith(".weight")}


@pytest.mark.parametrize("way", ["data_parallel_shard_degree", "tensor_parallel_degree"])
def test_the_debug_llama_trains_saves_and_resumes(folder, way):
    first = losses(folder, way, {f"parallelism.{way}": 2})
    assert list(first) == list(range(1, STEPS + 1)) and first[STEPS] < first[1] - 0.3
    ended = weights(folder / way)
    resumed = losses(folder, way, {f"parallelism.{way}": 2, "checkpoint.load_step": STEPS // 2})
    assert resumed == {step: first[step] for step in range(STEPS // 2 + 1, STEPS + 1)}
    assert len(ended) > 50
    assert_close(weights(folder / way), ended)


# The settings of TorchTitan's llama3_8b.toml, which its wheel lacks.
LLAMA_8B = {"model.flavor": "8B", "training.seq_len": 8192, "training.local_batch_size": 1, "optimizer.lr": 3e-4}
LLAMA_8B |= {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}


def test_a_step_of_the_8b_model_is_recorded_for_v5p_16(folder):
    command = arguments(folder, "8b", LLAMA_8B | {"training.steps": 2})
    programs = rehearsed_programs("v5p-16", *command, TORCH_TPU_FALLBACK="error", HF_HUB_OFFLINE=1)
    step = max((program["stablehlo"] for program in programs), key=len)
    assert "tpu_custom_call" in step
    assert all(step.count(op) >= 32 for op in ("func.call", "stablehlo.all_gather", "stablehlo.reduce_scatter"))


@pytest.mark.libtpu
def test_the_8b_model_rehearses_on_v5p_16(folder):
    command = ["rehearse", "--target=v5p-16", f"--json={folder / 'report.json'}", *arguments(folder, "8b", LLAMA_8B)]
    print(run_torchtpu(*command, timeout=3600, TORCH_TPU_FALLBACK="error", HF_HUB_OFFLINE=1).stdout)
    (report,) = json.loads((folder / "report.json").read_text())["reports"]
    assert report["fits"] and report["chips"] == 8
    assert "splash attention" in {kernel["kernel"] for kernel in report["kernels"]}
