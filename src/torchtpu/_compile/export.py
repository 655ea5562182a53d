"""A `torch.export` program as a StableHLO module with its weights."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torchtpu._compile.replay import DeviceGraph, Phase
from torchtpu._runtime import startup
from torchtpu._torch_compat import flatten_export_arguments, tree_leaves, tree_map_only

_FORMAT = 1


@dataclass(frozen=True)
class StableHLO:
    """The function `main` of `text` takes `weights` and then `inputs`, in order, and gives `outputs`.

    An output that has the name of a weight or of an input is its new value.
    """

    text: str
    weights: dict[str, Tensor]
    inputs: list[str]
    outputs: list[str]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes module.mlir, weights.pt and export.json."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "module.mlir").write_text(self.text)
        torch.save(self.weights, folder / "weights.pt")
        names = {"weights": list(self.weights), "inputs": self.inputs, "outputs": self.outputs}
        (folder / "export.json").write_text(json.dumps({"format": _FORMAT, **names}, indent=1))


def export_stablehlo(program: ExportedProgram, *args: Any, **kwargs: Any) -> StableHLO:
    """Lowers `program`, exported on any device, for the shapes of the arguments or else of its example inputs."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, got {type(program).__name__}")
    startup.start()
    if not args and not kwargs:
        args, kwargs = program.example_inputs or ((), {})
    given = iter(flatten_export_arguments(program, args, kwargs))
    program = program.run_decompositions({})

    stored = program.state_dict | program.constants
    weights, inputs, arguments = {}, [], []
    for spec in program.graph_signature.input_specs:
        value = next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target]
        if isinstance(value, Tensor):
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(spec.arg.name)
            else:
                weights[spec.target] = value.detach().cpu().contiguous()
            value = torch.empty(value.shape, dtype=value.dtype, device="tpu")
        arguments.append(value)

    graph = DeviceGraph(_on_tpu(program), Phase.INFERENCE).graph
    # Constants among the inputs are in the graph already.
    text = graph and graph.stablehlo([x if isinstance(x, Tensor | int | float) else 0 for x in arguments])
    if not text:
        raise NotImplementedError(
            "expected a program that is one fixed computation, but it draws random numbers, has shapes that depend on "
            "data, or uses a custom op or one that runs only on the CPU. For dropout, call model.eval() before export"
        )
    values = [getattr(node, "meta", {}).get("val") for node in tree_leaves(program.graph.output_node().args)]
    specs = [
        s for s, value in zip(program.graph_signature.output_specs, values, strict=True) if isinstance(value, Tensor)
    ]
    return StableHLO(
        text, weights, inputs, [s.arg.name if s.kind == OutputKind.USER_OUTPUT else s.target for s in specs]
    )


def _on_tpu(program: ExportedProgram) -> torch.fx.GraphModule:
    device = torch.device("tpu", torch.accelerator.current_device_index())
    module = copy.deepcopy(program.graph_module)
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: device, (node.args, dict(node.kwargs)))
            node.meta["val"] = tree_map_only(Tensor, lambda fake: fake.to(device), node.meta.get("val"))
    return module
