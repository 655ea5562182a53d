"""Chooses what a compiled forward pass saves for its backward pass: what eager mode would."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torchtpu._compile.packing import pack_saved
from torchtpu._compile.stages import is_random
from torchtpu._torch_compat import META_RECOMPUTE, default_partition, is_backward_node, mark_as_backward, must_recompute

aten = torch.ops.aten

_WHOLE_VIEWS = (aten.detach.default, aten.t.default, aten.transpose.int, aten.permute.default, aten.view.default)


def _save_random_result(node: fx.Node) -> None:
    """Saves a random op's result, since PyTorch can recompute one only on the devices that it knows.

    For dropout only the mask is saved, and the output is recomputed from it.
    """
    parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if node.target is aten.native_dropout.default and node.args[2] is not False and len(parts) == 2:
        (x, probability, _), result = node.args, parts.pop(0)
        if isinstance(probability, float) and probability < 1:
            result.prepend(parts[1])
            result.target, result.args = aten.native_dropout_backward.default, (x, parts[1], 1 / (1 - probability))
        else:
            parts[0] = result
    for saved in (node, *parts.values()):
        saved.meta[META_RECOMPUTE] = CheckpointPolicy.MUST_SAVE


def _is_recomputable_view(node: fx.Node) -> bool:
    if node.target not in _WHOLE_VIEWS or is_backward_node(node):
        return False
    return META_RECOMPUTE not in node.meta and META_RECOMPUTE not in node.all_input_nodes[0].meta


def _recompute_views(user: fx.Node) -> None:
    """Has the backward graph take its views again from their bases, so that the bases are what is saved.

    A saved view would be a copy here. It would keep a weight that FSDP2 has freed, and hide a write to its base.
    """
    for view in filter(_is_recomputable_view, user.all_input_nodes):
        with user.graph.inserting_before(user):
            recomputed = user.graph.node_copy(view)
        mark_as_backward(recomputed)
        user.replace_input_with(view, recomputed)
        _recompute_views(recomputed)


def partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """XLA usually sees both halves as one program, so only what the user has checkpointed is recomputed."""
    for node in list(joint.graph.nodes):
        if must_recompute(node) and is_random(node):
            _save_random_result(node)
        if is_backward_node(node):
            _recompute_views(node)
    joint.recompile()
    forward, backward = default_partition(joint, *arguments, **options)
    pack_saved(forward, backward, options["num_fwd_outputs"])
    return forward, backward
