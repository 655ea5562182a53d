"""`torch.cond`, `while_loop` and `scan` as loops in the program, so that the host reads no condition.

Each lowering takes the fake results of its node, and then the node's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._decompositions.table import at, put_at
from torchtpu._torch_compat import control_flow_ops

Part = Callable[..., Sequence[Any]]


def _loop(condition: Callable[..., Tensor], body: Part, state: Sequence[Any], fixed: Sequence[Any]) -> list[Tensor]:
    """Both functions take the state and then `fixed`, which may hold numbers too."""
    if not all(isinstance(x, Tensor) for x in state):
        _C.forbid_tracing()
    count = len(state)

    def arguments(values: list[Tensor]) -> list[Any]:
        tensors = iter(values[count:])
        return [*values[:count], *(next(tensors) if isinstance(x, Tensor) else x for x in fixed)]

    def step(values: list[Tensor]) -> list[Tensor]:
        results = list(body(*arguments(values)))
        if [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in results] != [(x.shape, x.dtype) for x in state]:
            _C.forbid_tracing()
        return results + values[count:]

    start = [*state, *(x for x in fixed if isinstance(x, Tensor))]
    return _C.while_loop(lambda values: [condition(*arguments(values)).reshape(())], step, start, True)[:count]


def _blank(fake: object) -> Tensor:
    if not isinstance(fake, Tensor) or not all(isinstance(size, int) for size in fake.shape):
        _C.forbid_tracing()
    assert isinstance(fake, Tensor)
    return torch.zeros(fake.shape, dtype=fake.dtype, device=fake.device)


def cond(
    fakes: list[Any], holds: Tensor | bool, if_true: Part, if_false: Part, operands: Sequence[Any]
) -> Sequence[Any]:
    """Each branch is a loop of one turn or none."""
    if not isinstance(holds, Tensor):
        return (if_true if holds else if_false)(*operands)
    results, holds = [_blank(fake) for fake in fakes], holds.bool().reshape(())
    for is_due, branch in ((holds, if_true), (~holds, if_false)):

        def once(is_due: Tensor, *rest: Any, branch: Part = branch) -> list[Tensor]:
            return [~is_due, *branch(*rest[len(fakes) :])]

        results = _loop(lambda is_due, *_: is_due, once, [is_due, *results], operands)[1:]
    return results


def while_loop(
    _fakes: list[Any], condition: Callable[..., Tensor], body: Part, state: Sequence[Any], fixed: Sequence[Any]
) -> list[Tensor]:
    return _loop(condition, body, state, fixed)


def scan(
    fakes: list[Any], combine: Part, carry: Sequence[Tensor], xs: Sequence[Tensor], fixed: Sequence[Any]
) -> list[Tensor]:
    if not xs or len(xs[0]) == 0:
        _C.forbid_tracing()
    stacks, count = [_blank(fake) for fake in fakes[len(carry) :]], len(carry)

    def step(turn: Tensor, *rest: Any) -> list[Tensor]:
        rows = [at(x, 0, turn) for x in rest[len(fakes) : len(fakes) + len(xs)]]
        results = combine(*rest[:count], *rows, *rest[len(fakes) + len(xs) :])
        filled = (put_at(stack, 0, turn, y) for stack, y in zip(rest[count : len(fakes)], results[count:], strict=True))
        return [turn + 1, *results[:count], *filled]

    turn = xs[0].new_zeros((), dtype=torch.long)
    return _loop(lambda turn, *_: turn < len(xs[0]), step, [turn, *carry, *stacks], [*xs, *fixed])[1:]


LOWERINGS: dict[object, Callable[..., Sequence[Any]]] = dict(
    zip(control_flow_ops(), (cond, while_loop, scan), strict=True)
)
