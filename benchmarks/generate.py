"""Tokens a second of Hugging Face's `generate` with a static cache, side by side. The tokens must agree.

python generate.py openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import sys
import time
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TORCH_TPU_FALLBACK="error")

import torch
import transformers

TOKENS = 32
PROMPT = "The tensor processing unit is"


def measure(name: str, system: str) -> tuple[list[int], float]:
    device = "tpu" if system == "tpu-compiled" else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(device)
    options: dict[str, Any] = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "cache_implementation": "static"}
    if system == "inductor":  # The library compiles by itself on accelerators only.
        options["compile_config"] = transformers.CompileConfig(mode="default")
        options["compile_config"]._compile_all_devices = True
    torch.compiler.reset()
    best = float("inf")
    for _ in range(4):
        torch.get_device_module("tpu").reset_stats()
        start = time.perf_counter()
        tokens = model.generate(**prompt, **options, do_sample=False)[0].tolist()
        best = min(best, time.perf_counter() - start)
    return tokens, TOKENS / best


if __name__ == "__main__":
    for name in sys.argv[1:]:
        expected: list[int] = []
        for system in ("cpu", "inductor", "tpu-compiled"):
            tokens, rate = measure(name, system)
            expected = expected or tokens
            if tokens != expected:
                sys.exit(f"{name} on {system}: tokens {tokens}, expected {expected}")
            launches = torch.get_device_module("tpu").stats()["launches"] / TOKENS
            print(f"{name:40}{system:14}{rate:6.1f} tokens a second, {launches:.1f} launches a token", flush=True)
