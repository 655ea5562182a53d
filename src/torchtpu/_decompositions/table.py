"""The table of our decompositions, and the helpers that they are written with.

A decomposition is traced once for each signature, on tracers, into one Function. One that reads a value or draws
random numbers cannot be traced, and runs at each call. If its op is pointwise or structured, the CPU's checks have
passed before it runs, and its results get the CPU's dtypes and strides.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._torch_compat import OpOverload, hidden_from_dynamo

aten = torch.ops.aten
own = torch.ops.torchtpu

OURS: dict[OpOverload, Callable[..., Any]] = {}

_library = torch.library.Library("aten", "IMPL")

Decomposition = TypeVar("Decomposition", bound=Callable[..., Any])


def decomposes(*ops: OpOverload) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def implement(op: OpOverload | str, function: Callable[..., Any], key: str) -> None:
    """For the few kernels that return something other than tensors, or that must sit above autograd."""
    _library.impl(op, hidden_from_dynamo(function), key)


def expect(condition: bool, message: str, error: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise error(message)


def upcast(x: Tensor) -> Tensor:
    """`x` in the dtype that PyTorch computes in, which is float32 for narrower floats."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def iota(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def fori_loop(
    count: int | Tensor,
    body: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    fixed: Sequence[Tensor] = (),
    checks: bool = False,
) -> list[Tensor]:
    """Runs `state = body(i, *state, *fixed)` for each `i` below `count`, as one loop in the program.

    The body may use no other tensors. The indices in it are checked for their range only with `checks`.
    """
    i = state[0].new_zeros((), dtype=torch.long)

    def step(values: list[Tensor]) -> list[Tensor]:
        return [values[0] + 1, values[1], *body(values[0], *values[2:]), *values[2 + len(state) :]]

    final = _C.while_loop(lambda values: [values[0] < values[1]], step, [i, i + count, *state, *fixed], checks)
    return final[2 : 2 + len(state)]


def dynamic_index(x: Tensor, dim: int, i: Tensor) -> Tensor:
    """`x.select(dim, i)` for an index that is on the device."""
    return x.index_select(dim, i.reshape(1)).squeeze(dim)


def dynamic_update(x: Tensor, dim: int, i: Tensor, value: Tensor) -> Tensor:
    """A copy of `x` that has `value` at index `i` of `dim`."""
    return x.index_copy(dim, i.reshape(1), value.unsqueeze(dim))


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, given those of `function`'s results. It stays on this thread, where the trace is."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grads, materialize_grads=True)
