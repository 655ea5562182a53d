"""`torch.cond`, `while_loop` and `scan` as loops in the program, so that the host reads no condition.

Each lowering takes the fake results of its node, and then the node's arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._decompositions.table import dynamic_index, dynamic_update
from torchtpu._torch_compat import control_flow_ops

Subgraph = Callable[..., Sequence[Any]]


def _loop(condition: Callable[..., Tensor], body: Subgraph, state: Sequence[Any], fixed: Sequence[Any]) -> list[Tensor]:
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


def _zeros_like_fake(fake: object) -> Tensor:
    if not isinstance(fake, Tensor) or not all(isinstance(size, int) for size in fake.shape):
        _C.forbid_tracing()
    assert isinstance(fake, Tensor)
    return torch.zeros(fake.shape, dtype=fake.dtype, device=fake.device)


def cond(
    fakes: list[Any], predicate: Tensor | bool, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]
) -> Sequence[Any]:
    """Each branch is a loop that runs once if it is taken, and otherwise not at all."""
    if not isinstance(predicate, Tensor):
        return (if_true if predicate else if_false)(*operands)
    results, predicate = [_zeros_like_fake(fake) for fake in fakes], predicate.bool().reshape(())
    for is_taken, branch in ((predicate, if_true), (~predicate, if_false)):

        def once(is_taken: Tensor, *rest: Any, branch: Subgraph = branch) -> list[Tensor]:
            return [~is_taken, *branch(*rest[len(fakes) :])]

        results = _loop(lambda is_taken, *_: is_taken, once, [is_taken, *results], operands)[1:]
    return results


def while_loop(
    _fakes: list[Any], condition: Callable[..., Tensor], body: Subgraph, state: Sequence[Any], fixed: Sequence[Any]
) -> list[Tensor]:
    return _loop(condition, body, state, fixed)


def scan(
    fakes: list[Any], combine: Subgraph, carry: Sequence[Tensor], xs: Sequence[Tensor], fixed: Sequence[Any]
) -> list[Tensor]:
    if not xs or len(xs[0]) == 0:
        _C.forbid_tracing()
    stacks, count = [_zeros_like_fake(fake) for fake in fakes[len(carry) :]], len(carry)

    def step(i: Tensor, *rest: Any) -> list[Tensor]:
        rows = [dynamic_index(x, 0, i) for x in rest[len(fakes) : len(fakes) + len(xs)]]
        results = combine(*rest[:count], *rows, *rest[len(fakes) + len(xs) :])
        filled = (
            dynamic_update(stack, 0, i, y) for stack, y in zip(rest[count : len(fakes)], results[count:], strict=True)
        )
        return [i + 1, *results[:count], *filled]

    i = xs[0].new_zeros((), dtype=torch.long)
    return _loop(lambda i, *_: i < len(xs[0]), step, [i, *carry, *stacks], [*xs, *fixed])[1:]


LOWERINGS: dict[object, Callable[..., Sequence[Any]]] = dict(
    zip(control_flow_ops(), (cond, while_loop, scan), strict=True)
)
