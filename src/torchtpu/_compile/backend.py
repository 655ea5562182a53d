"""The backend "tpu" of torch.compile."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, must_recompute
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from torchtpu import _startup
from torchtpu._compile import stages
from torchtpu._compile.replay import Role

aten = torch.ops.aten

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")


def uses_tpu(graph: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "tpu" for value in values)


def _save_draw(node: fx.Node) -> None:
    """PyTorch can replay random numbers only on the devices that it knows. Of dropout, the mask alone is kept."""
    parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if node.target is aten.native_dropout.default and node.args[2] is not False and len(parts) == 2:
        (x, probability, _), result = node.args, parts.pop(0)
        if isinstance(probability, float) and probability < 1:
            result.prepend(parts[1])
            result.target, result.args = aten.native_dropout_backward.default, (x, parts[1], 1 / (1 - probability))
        else:
            parts[0] = result
    for saved in (node, *parts.values()):
        saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """XLA usually sees both halves as one program, so only what the user has checkpointed is recomputed."""
    for node in list(joint.graph.nodes):
        if must_recompute(node) and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            _save_draw(node)
    joint.recompile()
    return default_partition(joint, *arguments, **options)


def _compile(role: Role, by_formulas: bool, graph: fx.GraphModule, _inputs: object) -> Callable[[list[Any]], Any]:
    _startup.start()
    context = torch._guards.TracingContext.try_get()
    # The outputs after these are saved for the backward pass, and nobody else sees them.
    visible = context.fw_metadata.num_forward if role is Role.FORWARD and context and context.fw_metadata else None
    forward = stages.build(graph, role, 0 if role is Role.BACKWARD else visible, by_formulas)

    def run(arguments: list[Any]) -> Any:
        results = forward(*arguments)
        arguments.clear()
        return results

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def tpu(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor's modes and options are accepted and change nothing: a step is one launch, tuned by XLA, already."""
    if mode not in (None, *_MODES):
        raise ValueError(f"expected the mode to be one of {', '.join(_MODES)}, got {mode!r}")
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    by_formulas = not any("_backward" in str(node.target) for part in parts for node in part.graph.nodes)
    return aot_autograd(
        fw_compiler=partial(_compile, Role.FORWARD, False),
        bw_compiler=lambda *arguments: _compile(Role.BACKWARD, by_formulas, *arguments),
        inference_compiler=partial(_compile, Role.INFERENCE, False),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )(graph, inputs)
