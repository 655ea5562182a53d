"""Has the first step of torch.optim.SGD be the same program as the second, so that a model compiles once.

PyTorch starts a momentum buffer as a copy of the gradient. An ordinary update of -0.0 gives the same bits.
"""

from typing import Any

import torch

from torchtpu._torch_compat import patches


def install() -> None:
    patches.patch_sgd(_prepare)


def _prepare(lists: tuple[Any, ...], options: dict[str, Any]) -> None:
    """`lists` are the parameters, the gradients and the momentum buffers."""
    if len(lists) == 3 and _is_undamped(options):
        _start_buffers(*lists[1:])


def _is_undamped(options: dict[str, Any]) -> bool:
    momentum, dampening = options.get("momentum"), options.get("dampening")
    if not isinstance(momentum, int | float) or not isinstance(dampening, int | float):
        return False
    return 0 < momentum <= 1 and dampening == 0 and not options.get("fused") and not torch.is_grad_enabled()


def _start_buffers(grads: list[torch.Tensor], buffers: list[torch.Tensor | None]) -> None:
    for i, (grad, buffer) in enumerate(zip(grads, buffers, strict=False)):
        if buffer is None and _is_plain(grad):
            buffers[i] = torch.full_like(grad, -0.0)


def _is_plain(grad: torch.Tensor) -> bool:
    is_dense = type(grad) is torch.Tensor and grad.layout == torch.strided
    return is_dense and grad.device.type == "tpu" and grad.is_floating_point()
