"""PyTorch's ModuleInfo and OptimizerInfo databases, against the CPU. `make test` runs a seeded sample."""

import copy
import random

import pytest
import torch
from chipless import compiled_programs
from helpers import assert_close, counting, on
from sweep.comparison import assert_same_metadata, assert_same_values, moved, to_double, to_tpu
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves


def sampled(entries, count):
    everyday = random.Random(0).sample(range(len(entries)), count)
    return [pytest.param(e, id=e.name, marks=() if i in everyday else pytest.mark.long) for i, e in enumerate(entries)]


def is_random(module):
    kinds = (torch.nn.Dropout, torch.nn.RReLU) if module.training else ()
    return any(isinstance(m, kinds) and getattr(m, "p", 1) > 0 for m in module.modules())


def run_module(module, sample, move):
    args, kwargs = moved((sample.forward_input.args, sample.forward_input.kwargs), move)
    outputs = [x for x in tree_leaves(module(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    leaves = [
        x
        for x in (*tree_leaves((args, kwargs)), *module.parameters())
        if isinstance(x, torch.Tensor) and x.requires_grad
    ]
    tracked = [x for x in outputs if x.requires_grad]
    weights = [torch.arange(x.numel()).remainder(7).reshape(x.shape).to(x) / 8 for x in tracked]
    grads = torch.autograd.grad(tracked, leaves, weights, materialize_grads=True) if tracked else ()
    return outputs, grads, list(module.buffers())


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("info", sampled(module_db, 12))
def test_a_module_matches_the_cpu(info, training):
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    samples = [s for s in samples if s.forward_input is not None]
    for sample in random.Random(training).sample(samples, min(2, len(samples))):
        module = (
            info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).float().train(training)
        )
        if info.is_lazy:
            module(*sample.forward_input.args, **sample.forward_input.kwargs)
        on_device, exact = copy.deepcopy(module).to("tpu"), copy.deepcopy(module).double()
        actual, expected = run_module(on_device, sample, to_tpu), run_module(module, sample, lambda x: x)
        assert_same_metadata(actual, expected, strides=False)
        if not is_random(module):
            assert_same_values(actual, expected, lambda m=exact, s=sample: run_module(m, s, to_double))


@pytest.mark.parametrize("info", sampled([info for info in optim_db if not info.only_supports_sparse_grads], 3))
def test_an_optimizer_matches_the_cpu(info):
    start = [torch.randn(4, 3), torch.randn(2, 5)]

    def train(device, settings):
        parameters = [torch.nn.Parameter(x) for x in on(device, start)]
        optimizer = info.optim_cls(parameters, **copy.deepcopy(settings))

        def closure():
            optimizer.zero_grad()
            loss = sum((p - 1).square().sum() for p in parameters)
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return parameters

    # Muon works in bfloat16.
    tolerances = {"rtol": 1.6e-2, "atol": 1e-3} if info.name == "Muon" else {}
    for case in info.optim_inputs_func(device="cpu", dtype=torch.float32):
        for implementation in ({}, *([{"fused": True}] if "fused" in info.supported_impls else [])):
            settings = case.kwargs | implementation
            assert_close(train("tpu", settings), train("cpu", settings), **tolerances)


@pytest.mark.parametrize("kind", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM])
def test_a_recurrent_layer_is_a_loop_in_the_program(kind):
    layer = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    on_device = copy.deepcopy(layer).to("tpu")
    with compiled_programs() as programs, counting() as counts:
        for length in (5, 50):
            x = torch.randn(2, length, 3)
            grads = [
                torch.autograd.grad(m(i)[0].sin().mean(), list(m.parameters()))
                for m, i in ((on_device, x.to("tpu")), (layer, x))
            ]
            assert_close(*grads)
    assert counts["launches"] == 2
    assert programs[0].count("\n") == programs[1].count("\n")
