"""Patches for torch.multiprocessing and DLPack, which have no hooks for a device whose memory has no address.

Each leaves the tensors and storages of other devices to PyTorch.
"""

import functools
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from torchtpu._torch_compat import tree_leaves


def _wrap_method(owner: type, name: str, ours: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if self.device.type == "tpu" else original)(self, *args, **kwargs)

    setattr(owner, name, method)


def patch_reductions(reduce_tensor: Callable[[Tensor], Any], reduce_storage: Callable[[UntypedStorage], Any]) -> None:
    """PyTorch would move a storage to the host's shared memory, from under its tensors."""

    def register(kind: type, ours: Callable[[Any], Any], original: Callable[[Any], Any]) -> None:
        reduction.register(kind, lambda x: (ours if x.device.type == "tpu" else original)(x))

    register(Tensor, reduce_tensor, reductions.reduce_tensor)
    register(torch.nn.Parameter, reduce_tensor, reductions.reduce_tensor)
    register(UntypedStorage, reduce_storage, reductions.reduce_storage)


def storages_in(arguments: Any) -> list[UntypedStorage]:
    """Those among what PyTorch reduces a tensor to. The public way to unwrap them warns."""
    return [x._untyped_storage for x in tree_leaves(arguments) if isinstance(x, torch.TypedStorage)]


def patch_shared_memory(share: Callable[[UntypedStorage], Any], is_shared: Callable[[UntypedStorage], bool]) -> None:
    """`share_memory_` would do nothing and say nothing, and `is_shared` would be false after it."""
    _wrap_method(UntypedStorage, "share_memory_", share)
    _wrap_method(UntypedStorage, "is_shared", is_shared)


def patch_dlpack_export(export: Callable[..., Any], locate: Callable[[Tensor], tuple[int, int]]) -> None:
    """`__dlpack__` would hand out `data_ptr()`, and `__dlpack_device__` does not know a renamed device."""
    _wrap_method(Tensor, "__dlpack__", export)
    _wrap_method(Tensor, "__dlpack_device__", locate)


def patch_from_dlpack(convert: Callable[..., Tensor]) -> None:
    """It would take a tensor's copy on the host for the tensor. `convert` gets the original before its arguments."""
    original = torch.utils.dlpack.from_dlpack

    @functools.wraps(original)
    def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
        return convert(original, ext_tensor, device, copy)

    torch.from_dlpack = torch.utils.dlpack.from_dlpack = from_dlpack
