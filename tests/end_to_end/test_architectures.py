"""Real architectures give the CPU's outputs and gradients, with no fallback."""

import copy

import pytest
import torch
from architectures import DIFFUSERS, TRANSFORMERS, build
from helpers import assert_close, on
from torch._dynamo.utils import counters

# One of each kind runs in `make test`, and all of them in `make test-long`.
EVERYDAY = {"llama", "mixtral", "mamba", "deberta-v2", "t5", "swin", "wav2vec2", "vae"}
EVERYDAY_COMPILED = {"mixtral"}


def cases(everyday):
    return [pytest.param(name, marks=() if name in everyday else pytest.mark.long) for name in TRANSFORMERS | DIFFUSERS]


@pytest.mark.parametrize("name", cases(EVERYDAY))
def test_forward_and_backward_match_the_cpu(name):
    compare(name, lambda model: None)


@pytest.mark.parametrize("name", cases(EVERYDAY_COMPILED))
def test_compiled_they_match_too_and_break_no_more_often_than_on_the_cpu(name):
    def count_breaks(work):
        torch.compiler.reset()
        counters.clear()
        work()
        return sum(counters["graph_break"].values())

    def on_the_cpu():
        model, inputs = build(name)
        torch.compile(model.eval(), backend="eager")(**inputs)

    ours = count_breaks(lambda: compare(name, torch.nn.Module.compile))
    assert counters["aot_autograd"]["ok"] > 0
    assert ours == 0 or ours <= count_breaks(on_the_cpu)


def compare(name, prepare):
    def run(model, inputs):
        output = model(**inputs)
        result = output.sample if name in DIFFUSERS else output[1]
        (result.square().mean() if name in DIFFUSERS else output.loss).backward()
        return {"result": result} | {key: p.grad for key, p in model.named_parameters() if p.grad is not None}

    model, inputs = build(name)
    model.eval()
    prepare(moved := copy.deepcopy(model).to("tpu"))
    actual, expected = run(moved, on("tpu", inputs)), run(model, inputs)
    assert actual.keys() == expected.keys()
    # Rounding errors are relative to the terms that were summed, and some gradients cancel to nothing.
    floor = 1e-6 * max(x.abs().max().item() for x in expected.values())
    for key, value in expected.items():
        assert_close(
            actual[key], value, rtol=0, atol=1e-4 * value.abs().max().item() + floor, msg=lambda m, k=key: f"{k}: {m}"
        )
    assert torch.tpu.stats()["launches"] > 0
