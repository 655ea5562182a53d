"""PyTorch's `flex_attention` has a fixed list of devices. This can go when it asks the device instead."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

_AUTOCAST: DispatchKey = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _kernel(name: str) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        from torchtpu._kernels import flex

        return getattr(flex, name)(*arguments)

    return run


def _autocast(*arguments: Any) -> Any:
    cast = torch.amp.autocast_mode._cast(arguments[:3], "tpu", torch.get_autocast_dtype("tpu"))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return flex_attention(*cast, *arguments[3:])


def apply(module: Any) -> None:
    validate = module._validate_device

    def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "tpu":
            validate(query, key, value)

    module._validate_device = validate_others
    if DispatchKey.PrivateUse1 not in flex_attention.py_kernels:
        flex_attention.py_impl(DispatchKey.PrivateUse1)(_kernel("forward"))
        flex_attention.py_impl(_AUTOCAST)(_autocast)
        flex_attention_backward.py_impl(DispatchKey.PrivateUse1)(_kernel("backward"))
        flex_attention_backward.fallthrough(_AUTOCAST)
