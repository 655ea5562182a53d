"""DLPack: other libraries get a copy in the host's memory, and PyTorch itself gets the tensor."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import DLDeviceType

_HOST = (DLDeviceType.kDLCPU, 0)
_READ_ONLY, _IS_COPIED = 1, 2


class _VersionedHeader(ctypes.Structure):
    """How a DLManagedTensorVersioned begins."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def _add_flags(capsule: Any, flags: int) -> None:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    _VersionedHeader.from_address(address).flags |= flags


def _expect_exportable(x: Tensor) -> None:
    if x.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if x.is_conj():
        raise BufferError("Can't export tensors with the conjugate bit set")
    if x.layout != torch.strided:
        raise BufferError("Can't export tensors with layout other than torch.strided")


def _expect_copy_allowed(copy: bool | None, source: object, target: object) -> None:
    if copy is False:
        raise BufferError(f"DLPack cannot pass a tensor from {source} to {target} without a copy, but got copy=False")


def locate(_x: Tensor) -> tuple[int, int]:
    """A consumer asks this to learn where the capsule's memory will be."""
    return _HOST


def export(
    x: Tensor,
    *,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
    **options: Any,
) -> Any:
    _expect_exportable(x)
    if dl_device is not None and tuple(dl_device) != _HOST:
        raise BufferError(f"DLPack can export a tpu tensor only to the CPU, but got dl_device={dl_device}")
    _expect_copy_allowed(copy, x.device, "another library")
    capsule = x.cpu().resolve_neg().__dlpack__(max_version=max_version, **options)
    if max_version is not None and max_version[0] >= 1:
        # Whoever has not asked for a copy may mean a write to reach the tensor.
        _add_flags(capsule, _IS_COPIED if copy else _IS_COPIED | _READ_ONLY)
    return capsule


def convert(original: Callable[..., Tensor], source: Any, device: Any, copy: bool | None) -> Tensor:
    target = None if device is None else torch.device(device)
    if isinstance(source, Tensor) and source.device.type == "tpu":
        _expect_exportable(source)
        tensor = source.detach()
    elif target is not None and target.type == "tpu":
        tensor = original(source)
    else:
        return original(source, device=device, copy=copy)
    result = tensor.to(target or tensor.device, copy=bool(copy))
    if result is not tensor:
        _expect_copy_allowed(copy, tensor.device, result.device)
    return result
