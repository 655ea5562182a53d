"""Tokens a second of vLLM on the device beside transformers on the CPU, in float32. The tokens must agree.

Each takes turns at 1 and at 16 prompts. transformers gets them as one batch, its best case: none waits or pads.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TORCH_TPU_FALLBACK="error")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
import transformers
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS, ROUNDS = 32, 64, 3


def by_vllm(llm: Any, ids: torch.Tensor) -> list[list[int]]:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": row} for row in ids.tolist()], params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def by_transformers(model: Any, ids: torch.Tensor) -> list[list[int]]:
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT:].tolist()


def rate(generate: Callable[[torch.Tensor], list[list[int]]], ids: torch.Tensor) -> tuple[float, list[list[int]]]:
    start = time.perf_counter()
    tokens = generate(ids)
    return len(ids) * TOKENS / (time.perf_counter() - start), tokens


if __name__ == "__main__":
    ours = partial(by_vllm, LLM(MODEL, dtype="float32", max_model_len=1024, max_num_seqs=16))
    theirs = partial(by_transformers, transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    torch.manual_seed(0)
    for count in (1, 16):
        rounds = []
        for _ in range(ROUNDS):
            ids = torch.randint(100, 10_000, (count, PROMPT))
            (a, actual), (b, expected) = rate(ours, ids), rate(theirs, ids)
            if actual != expected:
                sys.exit(f"tokens {actual}, expected {expected}")
            rounds.append((a, b, a / b))
        a, b, ratio = map(statistics.median, zip(*rounds, strict=True))
        print(f"{count:2} at once: vLLM {a:.1f} tokens/s, transformers {b:.1f}, ratio {ratio:.2f}", flush=True)
