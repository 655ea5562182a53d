"""Has torch.optim's Adam and AdamW take a step as one op, where they would take it as foreach ops on the device."""

from typing import Any

from torchtpu import _C
from torchtpu._torch_compat import patches

_HYPERPARAMETERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_FLAGS = ("decoupled_weight_decay", "maximize", "capturable")


def install() -> None:
    patches.patch_adam(_step_as_one_op)


def _step_as_one_op(lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """`lists` are the parameters, the gradients, both moments, AMSGrad's maxima and the step counts."""
    option = options.get
    is_foreach = not option("fused") and (option("foreach") or (option("foreach") is None and option("fused") is None))
    is_scaled = option("grad_scale") is not None or option("found_inf") is not None
    if not is_foreach or is_scaled or option("differentiable"):
        return False
    if len(lists) != 6 or bool(lists[4]) != option("amsgrad"):
        return False
    hyperparameters = tuple(map(option, _HYPERPARAMETERS))
    is_decoupled, maximizes, is_capturable = (bool(option(name)) for name in _FLAGS)
    return _C.step_adam(lists, hyperparameters, is_decoupled, maximizes, is_capturable)
