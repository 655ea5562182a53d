"""Tokens a second of Hugging Face's `generate`, side by side. The tokens must agree.

The compiled systems use a static cache. "tpu" and "cpu-growing" are eager, with the default cache that grows.

python generate.py openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import sys
import time
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TORCH_TPU_FALLBACK="error", TORCH_TPU_CACHE_DIR="off")

import torch
import transformers

TOKENS = 32
PROMPT = "The tensor processing unit is"


class Clock:
    """A streamer. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(name: str, system: str) -> tuple[list[int], str]:
    device = "tpu" if system.startswith("tpu") else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(device)
    options: dict[str, Any] = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    if system not in ("tpu", "cpu-growing"):
        options["cache_implementation"] = "static"
    if system == "inductor":  # The library compiles by itself on accelerators only.
        options["compile_config"] = transformers.CompileConfig(mode="default")
        options["compile_config"]._compile_all_devices = True
    torch.compiler.reset()
    runs = []
    for _ in range(4):
        torch.get_device_module("tpu").reset_stats()
        clock = Clock()
        tokens = model.generate(**prompt, **options, do_sample=False, streamer=clock)[0].tolist()
        runs.append((clock.times[-1] - clock.times[0], clock.times[2] - clock.times[0]))
    cold, warm = (f"{TOKENS / whole:5.1f} tokens/s, first in {first:6.3f} s" for whole, first in (runs[0], min(runs)))
    return tokens, f"cold {cold}; warm {warm}"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        expected: list[int] = []
        for system in ("cpu-growing", "tpu", "cpu", "inductor", "tpu-compiled"):
            tokens, figures = measure(name, system)
            expected = expected or tokens
            if tokens != expected:
                sys.exit(f"{name} on {system}: tokens {tokens}, expected {expected}")
            launches = torch.get_device_module("tpu").stats()["launches"] / TOKENS
            print(f"{name:38}{system:14}{figures}; {launches:.1f} launches a token", flush=True)
