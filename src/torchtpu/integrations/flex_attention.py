"""PyTorch's `flex_attention` has a fixed list of devices. This can go when it asks the device instead."""

from collections.abc import Callable
from typing import Any

from torchtpu._torch_compat import patches


def _kernel(name: str) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        from torchtpu._kernels import flex

        return getattr(flex, name)(*arguments)

    return run


def apply(module: Any) -> None:
    patches.patch_flex_attention(module, _kernel("forward"), _kernel("backward"))
