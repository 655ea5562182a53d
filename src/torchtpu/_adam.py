"""Has torch.optim's Adam and AdamW take a step as one op, where they would take it as foreach ops on the device."""

import functools
import importlib
from typing import Any

import torch

from torchtpu import _C

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")


def install() -> None:
    module: Any = importlib.import_module("torch.optim.adam")  # `torch.optim` deletes its attribute of this name.
    pytorchs_own = module.adam

    @functools.wraps(pytorchs_own)
    def adam(*lists: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or not _step_as_one_op(lists, options):
            pytorchs_own(*lists, **options)

    module.adam = adam


def _step_as_one_op(lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """`lists` are the parameters, the gradients, both moments, AMSGrad's peaks and the counts."""
    given = options.get
    is_foreach = not given("fused") and (given("foreach") or (given("foreach") is None and given("fused") is None))
    is_scaled = given("grad_scale") is not None or given("found_inf") is not None
    if not is_foreach or is_scaled or given("capturable") or given("differentiable"):
        return False
    if len(lists) != 6 or bool(lists[4]) != given("amsgrad"):
        return False
    numbers = tuple(map(given, _NUMBERS))
    return _C.step_adam(lists, numbers, bool(given("decoupled_weight_decay")), bool(given("maximize")))
