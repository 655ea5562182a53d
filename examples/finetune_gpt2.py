"""Fine-tunes DistilGPT2 on a short text, and lets it write. Only the word "tpu" sets this apart from a CUDA script."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "tpu"
MODEL = "distilbert/distilgpt2"
PROMPT = "The keeper of the lighthouse"
STEPS, BATCH, LENGTH, NEW_TOKENS = 30, 2, 64, 40


def train(model: Any, tokens: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    model.train()
    for step in range(1, STEPS + 1):
        began = time.perf_counter()
        starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1))
        batch = tokens[starts + torch.arange(LENGTH)].to(DEVICE)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:2}/{STEPS}  loss {loss.item():.3f}  {time.perf_counter() - began:.1f} s", flush=True)


@torch.no_grad()
def write(model: Any, tokenizer: Any) -> None:
    """Greedy decoding in a window of fixed length. That is one program, where `model.generate` needs a dozen."""
    model.eval()
    prompt = tokenizer(PROMPT).input_ids
    tokens = torch.tensor([prompt + [tokenizer.eos_token_id] * NEW_TOKENS], device=DEVICE)
    print(f"\n{PROMPT}", end="")
    for position in range(len(prompt), tokens.size(1)):
        tokens[0, position] = model(tokens, use_cache=False).logits[0, position - 1].argmax()
        print(tokenizer.decode(tokens[0, position].item()), end="", flush=True)
    print("\n")


def main() -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    model.to(DEVICE)
    text = Path(__file__).with_name("lighthouse.txt").read_text()
    train(model, tokenizer(text, return_tensors="pt").input_ids[0])
    write(model, tokenizer)

    stats = torch.get_device_module(DEVICE).stats()
    print(f"compiles {stats['compiles']}  launches {stats['launches']}  fallbacks {sum(stats['fallbacks'].values())}")


if __name__ == "__main__":
    main()
