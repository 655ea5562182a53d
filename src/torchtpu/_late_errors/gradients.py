"""Makes the gradients of an invalid tensor invalid.

The arithmetic need not show that: the gradient of `embedding(ids).sum()` reads no result of the forward pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchtpu import _C


def install() -> None:
    pytorchs_own = torch.autograd._make_grads

    @functools.wraps(pytorchs_own)
    def make_grads(outputs: Sequence[Any], grads: Sequence[Any], *rest: Any, **options: Any) -> tuple[Any, ...]:
        seeds = pytorchs_own(outputs, grads, *rest, **options)
        # A pass within a pass, as checkpointing runs, starts from gradients of the outer one.
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() >= 0:
            return seeds
        return tuple(map(_tied, seeds, outputs, grads))

    torch.autograd._make_grads = make_grads


def _tied(seed: Any, output: Any, given: Any) -> Any:
    if not _is_plain(_local(seed)) or not _is_plain(_local(output)) or seed.requires_grad:
        return seed
    seed = seed if given is None else seed.clone()
    _C.make_depend(_local(seed), _local(output))
    return seed


def _local(x: Any) -> Any:
    return getattr(x, "_local_tensor", x)


def _is_plain(x: Any) -> bool:
    if type(x) is not torch.Tensor or not x.is_tpu or x.layout != torch.strided:  # type: ignore[attr-defined]
        return False
    return torch._C._has_storage(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x)
