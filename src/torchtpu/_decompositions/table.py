"""What our decompositions are written with.

A decomposition is traced once for each signature, on placeholders, into one Function. One that reads a value or draws
random numbers cannot be, and runs at each call. If its op is pointwise or structured, the CPU's checks have passed
before it runs, and its results get the CPU's dtypes and strides.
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

Function = TypeVar("Function", bound=Callable[..., Any])


def decomposes(*ops: OpOverload) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        OURS.update(dict.fromkeys(ops, function))
        return function

    return enter


def implement(op: OpOverload | str, function: Callable[..., Any], key: str) -> None:
    """For the few kernels that return something other than tensors, or that must sit above autograd."""
    _library.impl(op, hidden_from_dynamo(function), key)


def expect(holds: bool, message: str, error: type[Exception] = RuntimeError) -> None:
    if not holds:
        raise error(message)


def wide(x: Tensor) -> Tensor:
    """`x` in the type that PyTorch computes in."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def repeat(
    count: int | Tensor,
    body: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    fixed: Sequence[Tensor] = (),
    checks: bool = False,
) -> list[Tensor]:
    """Runs `state = body(turn, *state, *fixed)` as a loop in the program. The body may use no other tensors.

    Its indices are checked only with `checks`.
    """
    turn = state[0].new_zeros((), dtype=torch.long)

    def step(values: list[Tensor]) -> list[Tensor]:
        return [values[0] + 1, values[1], *body(values[0], *values[2:]), *values[2 + len(state) :]]

    final = _C.while_loop(lambda values: [values[0] < values[1]], step, [turn, turn + count, *state, *fixed], checks)
    return final[2 : 2 + len(state)]


def at(x: Tensor, dim: int, turn: Tensor) -> Tensor:
    """`x.select(dim, turn)` for a position that is on the device."""
    return x.index_select(dim, turn.reshape(1)).squeeze(dim)


def put_at(x: Tensor, dim: int, turn: Tensor, value: Tensor) -> Tensor:
    return x.index_copy(dim, turn.reshape(1), value.unsqueeze(dim))


def pull_back(
    function: Callable[..., Any], inputs: Sequence[Tensor], grads: Tensor | Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, given those of `function`'s results. It stays on this thread, where the trace is."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grads, materialize_grads=True)
