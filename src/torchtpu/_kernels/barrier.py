"""The op behind `torch.tpu.ops.optimization_barrier`. Gradients pass through a barrier of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu._decompositions.table import own
from torchtpu._torch_compat import hidden_from_dynamo

_NAME = "torchtpu::optimization_barrier"


def _on_device(inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = [x.clone() for x in inputs]  # A clone shares its array, and records nothing.
    if held := [x for x in outputs if x.numel()]:
        own.barrier_(held)
    return outputs


def _keep_constants_constant(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*(y for x, y in zip(inputs[0], output, strict=True) if not x.requires_grad))
    ctx.wanted = [x.requires_grad for x in inputs[0]]


def _backward(ctx: Any, grads: list[Tensor]) -> list[Tensor | None]:
    held = iter(optimization_barrier([grad for grad, is_wanted in zip(grads, ctx.wanted, strict=True) if is_wanted]))
    return [next(held) if is_wanted else None for is_wanted in ctx.wanted]


# `torch.library.custom_op` would import Dynamo at the op's first call.
torch.library.define(_NAME, "(Tensor[] inputs) -> Tensor[]")
torch.library.impl(_NAME, "PrivateUse1", hidden_from_dynamo(_on_device))
torch.library.register_fake(_NAME, lambda inputs: [torch.empty_like(x) for x in inputs])
torch.library.register_autograd(_NAME, _backward, setup_context=_keep_constants_constant)
optimization_barrier = own.optimization_barrier.default
