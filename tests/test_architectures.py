"""Real architectures give the CPU's outputs and gradients, with no fallback."""

import copy

import pytest
import torch
from architectures import DIFFUSERS, TRANSFORMERS, build
from helpers import assert_close, on

# One of each kind runs in `make test`, and all of them in `make test-long`.
EVERYDAY = {"llama", "mixtral", "mamba", "deberta-v2", "t5", "swin", "wav2vec2", "vae"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in EVERYDAY else pytest.mark.long) for name in TRANSFORMERS | DIFFUSERS],
)
def test_forward_and_backward_match_the_cpu(name):
    def run(model, inputs):
        output = model(**inputs)
        result = output.sample if name in DIFFUSERS else output[1]
        (result.square().mean() if name in DIFFUSERS else output.loss).backward()
        return {"result": result} | {key: p.grad for key, p in model.named_parameters() if p.grad is not None}

    model, inputs = build(name)
    model.eval()
    actual, expected = run(copy.deepcopy(model).to("tpu"), on("tpu", inputs)), run(model, inputs)
    assert actual.keys() == expected.keys()
    # Rounding errors are relative to the terms that were summed, and some gradients cancel to nothing.
    floor = 1e-6 * max(x.abs().max().item() for x in expected.values())
    for key, value in expected.items():
        assert_close(
            actual[key], value, rtol=0, atol=1e-4 * value.abs().max().item() + floor, msg=lambda m, k=key: f"{k}: {m}"
        )
    assert torch.tpu.stats()["launches"] > 0
