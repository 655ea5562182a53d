"""Runs a model on the device in each way that a user can."""

from collections import Counter

import torch

from random_models.judge import Judge
from random_models.model import Model

WAYS = ["FUSED", "STRICT", "DEBUG", "compiled"]


def run_on_tpu(model, way):
    if way == "compiled":
        torch.compiler.reset()
        return model.run("tpu", wrap=lambda forward: torch.compile(forward, fullgraph=True))
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[way]):
        return model.run("tpu")


def check(seed, ways=WAYS):
    """Counts the results by the measure that they met."""
    model = Model(seed)
    judge, verdicts = Judge(model), Counter()
    for way in ways:
        results = run_on_tpu(model, way)
        try:
            verdicts.update(judge.verdict(name, results[name]) for name in judge.expected)
        except AssertionError as fault:
            raise AssertionError(f"seed {seed}, {way}: {fault}\n  {model}") from None
    return verdicts
