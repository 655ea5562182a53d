"""Makes the gradients of an invalid tensor invalid.

The data flow need not show that: the gradient of `embedding(ids).sum()` reads no result of the forward pass.
"""

from typing import Any

import torch

from torchtpu import _C
from torchtpu._torch_compat import has_own_storage, local_tensor
from torchtpu._torch_compat.patches import patch_initial_gradients


def install() -> None:
    patch_initial_gradients(_depending_on_output)


def _depending_on_output(grad: Any, output: Any, users_grad: Any) -> Any:
    if not _is_plain(local_tensor(grad)) or not _is_plain(local_tensor(output)) or grad.requires_grad:
        return grad
    grad = grad if users_grad is None else grad.clone()  # The user's own tensor must stay valid.
    _C.make_depend(local_tensor(grad), local_tensor(output))
    return grad


def _is_plain(x: Any) -> bool:
    if type(x) is not torch.Tensor or not x.is_tpu or x.layout != torch.strided:  # type: ignore[attr-defined]
        return False
    return has_own_storage(x)
