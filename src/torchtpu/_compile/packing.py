"""Saves a forward graph's small activations as one tensor, since PyTorch spends microseconds on each saved tensor.

When both passes are one program, the simplifier cancels the concatenation against its slices.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torchtpu._compile.replay import is_traceable
from torchtpu._compile.stages import mutates, results_of, views_down_to_base
from torchtpu._torch_compat import META_OUTPUT_DESCRIPTIONS, META_SKIPS_VERSION_CHECK, must_recompute

aten = torch.ops.aten

_MOST_BYTES = 64 << 10  # If the two passes end up in separate programs, each packed tensor is copied twice.
_FEWEST = 4


def pack_saved(forward: fx.GraphModule, backward: fx.GraphModule, user_outputs: int) -> None:
    """The outputs of `forward` after the first `user_outputs` are inputs of `backward`, by the same names."""
    parts = [part for module in (forward, backward) for part in module.modules() if isinstance(part, fx.GraphModule)]
    # With checkpointing, the barrier before a recomputation would mistake the unpacked slices for gradients.
    # In a graph that runs op by op, packing would cost as much as it saves.
    if any(must_recompute(node) or not is_traceable(node) for part in parts for node in part.graph.nodes):
        return
    results = results_of(forward.graph)
    seen = {views_down_to_base(node)[-1] for node in results[:user_outputs] if isinstance(node, fx.Node)}
    groups = defaultdict(list)
    for node in results[user_outputs:]:
        if node not in seen and _is_small_activation(node):
            groups[node.meta["val"].device, node.meta["val"].dtype].append(node)
    for group in groups.values():
        if len(group) >= _FEWEST:
            _unpack(backward.graph, group, _pack(forward.graph, group))
    forward.recompile()
    backward.recompile()


def _is_small_activation(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if node.op != "call_function" or mutates(node) or views_down_to_base(node)[-1] is not node:
        return False
    # An op's auxiliary outputs, such as a workspace, may have another shape here than its fake kernel says.
    if node.target is operator.getitem and node.args[1] != 0:
        return False
    if not isinstance(value, Tensor) or value.device.type != "tpu" or value.layout != torch.strided:
        return False
    is_static = all(isinstance(number, int) for number in (*value.shape, *value.stride()))
    is_checked = not node.meta.get(META_SKIPS_VERSION_CHECK)
    return is_static and is_checked and value.is_contiguous() and 0 < value.nbytes <= _MOST_BYTES


def _call(graph: fx.Graph, op: Callable[..., Any], *arguments: Any, name: str | None = None) -> fx.Node:
    node = graph.create_node("call_function", op, arguments, name=name)
    node.meta["val"] = op(*fx.map_arg(arguments, lambda source: source.meta["val"]))
    return node


def _pack(graph: fx.Graph, group: list[fx.Node]) -> fx.Node:
    output, results = graph.output_node(), results_of(graph)
    with graph.inserting_before(output):
        flat = [_call(graph, aten.reshape.default, node, [node.meta["val"].numel()]) for node in group]
        packed = _call(graph, aten.cat.default, flat, name=f"packed_from_{group[0].name}")
    results[results.index(group[0])] = packed
    members = set(group)
    kept = [place for place, node in enumerate(results) if node not in members]
    output.args = (tuple(results[place] for place in kept),)
    if META_OUTPUT_DESCRIPTIONS in output.meta:
        output.meta[META_OUTPUT_DESCRIPTIONS] = [output.meta[META_OUTPUT_DESCRIPTIONS][place] for place in kept]
    return packed


def _unpack(graph: fx.Graph, group: list[fx.Node], packed: fx.Node) -> None:
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(inputs[group[0].name]):
        whole = graph.placeholder(packed.name)
    whole.meta["val"] = packed.meta["val"]
    start = 0
    for node in group:
        value = node.meta["val"]
        with graph.inserting_before(first_op):
            flat = _call(graph, aten.slice.Tensor, whole, 0, start, start + value.numel())
            # Without the clone, the slice and the reshape would be planned as one view, and would not cancel.
            part = _call(graph, aten.view.default, _call(graph, aten.clone.default, flat), list(value.shape))
        inputs[node.name].replace_all_uses_with(part)
        graph.erase_node(inputs[node.name])
        start += value.numel()
