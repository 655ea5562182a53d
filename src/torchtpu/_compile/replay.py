"""Replays an ATen graph on the device's kernels: once into a Function if it can be one, and else op by op."""

import enum
import re
from typing import Any

import torch
from torch import Tensor, fx

from torchtpu import _C
from torchtpu._compile import control_flow
from torchtpu._kernels import jax_op
from torchtpu._locations import user_code
from torchtpu._locations.origins import Origin
from torchtpu._runtime import padding
from torchtpu._torch_compat import HigherOrderOperator, OpOverload, must_recompute, tree_leaves

aten = torch.ops.aten


class Phase(enum.Enum):
    """Which of AOTAutograd's graphs this is. The values are those of the C++ core."""

    INFERENCE = 0
    FORWARD = 1
    BACKWARD = 2


_RECOMPUTE = 3
_KNOWN_NAMESPACES = ("aten", "prims", "torchtpu", "_c10d_functional", "_dtensor")


def _line_of(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    for foreign in (user_code.INTERNALS + user_code.libraries(), user_code.INTERNALS):
        if own := [f"{file}:{line}" for file, line in frames if not file.startswith(foreign)]:
            return own[-1]
    return ""


def _module_of(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    return ".".join(word for word in re.findall(r"\w+", list(stack.values())[-1][0])[2:] if word != "_modules")


def is_traceable(node: fx.Node) -> bool:
    """A user's custom op may have side effects in Python, which a trace would run only once."""
    if isinstance(node.target, HigherOrderOperator):
        return node.target in control_flow.LOWERINGS or node.target.name().startswith("flex_attention")
    if isinstance(node.target, OpOverload):
        is_ours = node.target.namespace in _KNOWN_NAMESPACES or node.target.name() in jax_op.NAMES
        return is_ours and node.target is not aten._print.default
    return True


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, phase: Phase) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._phase = phase

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        is_backward, line = self._phase is Phase.BACKWARD, _line_of(node)
        phase_number = _RECOMPUTE if is_backward and must_recompute(node) else self._phase.value
        _C.describe_next_ops(line, Origin(line, _module_of(node), is_backward).encode(), phase_number)
        try:
            if lower := control_flow.LOWERINGS.get(node.target):
                return lower(tree_leaves(node.meta.get("val")), *self.fetch_args_kwargs_from_env(node)[0])
            return super().run_node(node)
        except Exception as error:
            if line and len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{error.args[0]}\n  issued at {line}",)
            raise


class DeviceGraph:
    """The part of a compiled graph that runs on the device. `graph` is None if it has to run op by op."""

    def __init__(self, module: fx.GraphModule, phase: Phase, may_trace: bool = True) -> None:
        parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
        for part in parts:
            for node in part.graph.nodes:
                # Our strides may differ from the fake tensor's, so a view could fail. In a functional graph a
                # reshape means the same.
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default
            part.recompile()
        given = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        devices = {x.device for x in given if isinstance(x, Tensor) and (x.dim() or not x.is_cpu)}
        is_on_one_device = len(devices) <= 1 and all(device.type == "tpu" for device in devices)
        is_dense = all(x.layout == torch.strided for x in given if isinstance(x, Tensor))
        all_traceable = all(is_traceable(node) for part in parts for node in part.graph.nodes)

        def replay(arguments: list[Any]) -> list[Any]:
            return _Interpreter(module, phase).run(*arguments)

        varying = enumerate(map(padding.bounds_of, given)) if phase is not Phase.BACKWARD else ()
        self._varying = [(place, dim, bound) for place, bounds in varying for dim, bound in bounds.items()]
        self._op_by_op = module.forward
        self.graph = _C.Graph(replay) if may_trace and is_on_one_device and is_dense and all_traceable else None
        if self.graph:
            self.graph.is_forward = phase is Phase.FORWARD

    def run(self, arguments: list[Any]) -> list[Any]:
        for place, dim, bound in self._varying:
            padding.mark_dynamic(arguments[place], dim, max=bound)
        results = self.graph.run(arguments) if self.graph else None
        return self._op_by_op(*arguments) if results is None else results
