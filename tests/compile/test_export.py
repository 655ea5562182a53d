"""An exported program is StableHLO that another framework can run."""

import numpy
import pytest
import torch
from chipless import compile_for_v5e
from helpers import assert_close, run_python
from torch import nn

RUN_IN_JAX = """
    import json, pathlib, jax, jax.extend, numpy
    from jax._src.lib import xla_client

    folder = pathlib.Path({folder!r})
    names = json.loads((folder / "export.json").read_text())
    arrays = numpy.load(folder / "arrays.npz")
    jax.config.update("jax_enable_x64", True)
    backend = jax.extend.backend.get_backend("cpu")
    devices = xla_client.DeviceList(tuple(backend.devices()))
    program = backend.compile_and_load((folder / "module.mlir").read_text(), devices)
    results = program.execute([jax.device_put(arrays[name]) for name in names["weights"] + names["inputs"]])
    numpy.savez(folder / "results.npz", **dict(zip(names["outputs"], results)))
"""


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.unused = nn.Embedding(11, 8), nn.Linear(2, 2)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.conv, self.norm = nn.Conv1d(5, 3, 1), nn.BatchNorm1d(3)

    def forward(self, ids, scale):
        x = self.layer(self.embed(ids) + torch.arange(8, device=ids.device) * torch.tensor(0.1))
        return {"features": self.norm(self.conv(x)) * scale, "best": x.argmax(-1)}


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_jax_computes_the_same_values(device, tmp_path):
    model, ids = Model().to(device), torch.randint(11, (4, 5))
    program = torch.export.export(model, (ids.to(device), 3))
    exported = torch.tpu.export_stablehlo(program)
    exported.save(tmp_path)
    assert exported.inputs == ["ids"]
    numpy.savez(tmp_path / "arrays.npz", ids=ids, **torch.load(tmp_path / "weights.pt"))
    run_python(RUN_IN_JAX.format(folder=str(tmp_path)))

    results = {name: torch.from_numpy(array) for name, array in numpy.load(tmp_path / "results.npz").items()}
    expected = list(model.cpu()(ids, 3).values())
    assert_close([results[name] for name in exported.outputs[-2:]], expected, rtol=1e-4, atol=1e-5)
    assert_close(results["norm.running_var"], model.norm.running_var)


@pytest.mark.libtpu
@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_it_compiles_for_a_v5e(device):
    program = torch.export.export(Model().to(device), (torch.randint(11, (4, 5)).to(device), 3))
    assert compile_for_v5e(torch.tpu.export_stablehlo(program).text) > 0


def test_a_dynamic_size_is_fixed_by_the_arguments():
    program = torch.export.export(nn.Linear(3, 2), (torch.ones(4, 3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert "-> (tensor<9x2xf32>)" in torch.tpu.export_stablehlo(program, torch.ones(9, 3)).text
    assert_close(program.module()(torch.zeros(2, 3))[0], program.state_dict["bias"])
    with pytest.raises((RuntimeError, AssertionError), match="3"):
        torch.tpu.export_stablehlo(program, torch.ones(9, 4))


def test_what_needs_a_host_is_refused():
    with pytest.raises(NotImplementedError, match="random numbers"):
        torch.tpu.export_stablehlo(torch.export.export(nn.Dropout(), (torch.ones(3),)))
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        torch.tpu.export_stablehlo(nn.Dropout())
