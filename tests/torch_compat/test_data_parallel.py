"""`nn.DataParallel` and its functions give the plain model's values and gradients, wherever the model is."""

import copy
import importlib
import inspect
import pickle
import warnings
from unittest import mock

import pytest
import torch
from patching import parameters_of, restoring
from torch import nn
from torch.nn import parallel
from torch.nn.parallel import _functions

from torchtpu._torch_compat import data_parallel

pytestmark = pytest.mark.filterwarnings("ignore:DataParallel runs the whole batch")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))

    def forward(self, x, extra=None):
        y = self.layers(x)
        return y if extra is None else {"y": y * extra["scale"][0], "name": extra["name"]}


def outcome(call, model, device="cpu"):
    x = torch.arange(20.0).view(5, 4).sin().to(device).requires_grad_()
    output = call(x, extra={"scale": [torch.tensor(3.0), None], "name": "kept"})
    assert output["name"] == "kept"
    output["y"].sin().sum().backward()
    values = [output["y"], x.grad, *(p.grad for p in model.parameters()), *model.buffers()]
    return output["y"].device, [value.cpu() for value in values]


def expect_like_plain(call, model, reference, inputs_on="cpu"):
    device, values = outcome(call, model, inputs_on)
    torch.testing.assert_close(values, outcome(reference, reference)[1], atol=1e-4, rtol=1e-4)
    return device


@pytest.fixture
def models():
    return (model := Model()), copy.deepcopy(model)


@pytest.mark.parametrize("ids", [None, [], [0], [0, 1, 2, 3], ["cuda:0"]])
def test_a_cpu_model_stays_on_the_cpu(models, ids):
    wrapped = nn.DataParallel(models[0], ids, output_device=0)
    assert expect_like_plain(wrapped, *models).type == "cpu" and wrapped.device_ids == []
    assert list(wrapped.state_dict()) == [f"module.{name}" for name in models[1].state_dict()]


@pytest.mark.two_devices
@pytest.mark.parametrize("inputs_on", ["cpu", "tpu:1"])
@pytest.mark.parametrize("moved", ["before", "after"])
@pytest.mark.parametrize(
    ("options", "result_on"),
    [
        ({}, "tpu:0"),
        ({"device_ids": [torch.device("tpu")]}, "tpu:0"),
        ({"device_ids": [0], "output_device": 1}, "tpu:0"),
        ({"device_ids": [0, 1], "output_device": 1}, "tpu:1"),
        ({"output_device": -1}, "cpu"),
    ],
)
def test_a_tpu_model_gets_its_inputs_moved(models, options, result_on, moved, inputs_on):
    wrapped = nn.DataParallel(models[0].to("tpu" if moved == "before" else "cpu"), **options).to("tpu")
    assert expect_like_plain(wrapped, *models, inputs_on) == torch.device(result_on)


@pytest.mark.two_devices
def test_a_tpu_model_moves_to_the_only_device_that_is_named(models):
    wrapped = nn.DataParallel(models[0].to("tpu"), [1])
    assert (wrapped.device_ids, wrapped.output_device) == ([1], 1)
    assert expect_like_plain(wrapped, *models) == torch.device("tpu:1")


def test_a_wrapped_model_can_be_pickled_and_moved_back(models):
    wrapped = pickle.loads(pickle.dumps(nn.DataParallel(models[0].to("tpu")))).cpu()
    assert expect_like_plain(wrapped, wrapped, models[1]).type == "cpu"


def test_a_subclass_keeps_its_own_scatter():
    class Unpacking(nn.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return super().scatter((torch.tensor(inputs[0]),), kwargs, device_ids)

    assert Unpacking(nn.PReLU().to("tpu"))([-4.0]).tolist() == [-1]


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_a_wrapped_model_compiles(device):
    model, x = nn.Linear(4, 2), torch.ones(3, 4)
    expected = model(x)
    compiled = torch.compile(nn.DataParallel(model.to(device)), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x).cpu(), expected)


@pytest.mark.two_devices
def test_idle_devices_are_mentioned_once_at_the_users_line(monkeypatch):
    monkeypatch.setattr(data_parallel, "_has_warned", False)
    x = torch.ones(1)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        nn.DataParallel(nn.PReLU())(x)
        nn.DataParallel(nn.PReLU().to("tpu"), [0])(x)
        assert not seen
        for _ in range(2):
            nn.DataParallel(nn.PReLU()).to("tpu")(x)
    assert [(w.filename, "DistributedDataParallel" in str(w.message)) for w in seen] == [(__file__, True)]


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_the_function_does_as_the_module(models, device):
    def call(x, **kwargs):
        return parallel.data_parallel(models[0], x, module_kwargs=kwargs)

    models[0].to(device)
    assert expect_like_plain(call, *models).type == device


@pytest.mark.two_devices
def test_the_parts_run_a_batch_on_two_devices():
    reference = nn.Linear(4, 2)
    model, x = copy.deepcopy(reference).to("tpu"), torch.randn(5, 4)
    outputs = parallel.parallel_apply(parallel.replicate(model, [0, 1]), parallel.scatter(x, [0, 1]), devices=[0, 1])
    assert [(y.device.index, len(y)) for y in outputs] == [(0, 3), (1, 2)]
    results = parallel.gather(outputs, 1), reference(x)
    for y in results:
        y.square().sum().backward()
    torch.testing.assert_close((results[0].cpu(), model.weight.grad.cpu()), (results[1], reference.weight.grad))
    assert not parallel.replicate(model, [0, 1], detach=True)[1].weight.requires_grad


def test_pytorch_would_move_a_cpu_model_and_the_signatures_are_ours():
    initialize = inspect.unwrap(nn.DataParallel.__init__)
    initialize(nn.DataParallel.__new__(nn.DataParallel), model := nn.PReLU(), [0])
    assert model.weight.device.type == "tpu"
    assert parameters_of(initialize) == ["self", "module", "device_ids", "output_device", "dim"]
    assert parameters_of(parallel.data_parallel)[1:] == [
        "inputs",
        "device_ids",
        "output_device",
        "dim",
        "module_kwargs",
    ]


def test_beside_a_gpu_only_what_is_on_the_device_is_taken_over():
    source, replicate = (importlib.import_module(f"torch.nn.parallel.{x}") for x in ("data_parallel", "replicate"))
    with (
        mock.patch.object(nn.DataParallel, "__init__", initialize := mock.Mock(return_value=None)),
        mock.patch.object(source, "data_parallel") as function,
        mock.patch.object(_functions.Scatter, "apply") as scatter,
        restoring(nn.DataParallel, "forward"),
        restoring(parallel, "data_parallel"),
        restoring(_functions.Gather, "apply"),
        restoring(replicate, "_broadcast_coalesced_reshape"),
    ):
        data_parallel.patch_module(is_beside_gpu=True)
        data_parallel.patch_function(is_beside_gpu=True)
        data_parallel.patch_transfers(is_beside_gpu=True)
        model, x = nn.PReLU().to("tpu"), torch.ones(1)
        assert nn.DataParallel(model)(x).device.type == parallel.data_parallel(model, x).device.type == "tpu"
        assert not (initialize.called or function.called or scatter.called)
        nn.DataParallel(model.cpu())
        parallel.data_parallel(model, x)
        _functions.Scatter.apply([0], None, 0, x)
        assert initialize.called and function.called and scatter.called
