"""Devices and tensors: "cuda" as a device's name, `.cuda()`, `is_cuda`, and types such as `torch.cuda.FloatTensor`."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._torch_compat import hidden_from_dynamo, translation
from torchtpu._translation import callers, summary
from torchtpu._utils.imports import after_import

_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")

_told_of_cuda: dict[int, CodeType] = {}  # By identity, since code is slow to hash.


class _LegacyType(type):
    """As `torch.cuda.FloatTensor`, which makes tensors, tells its own, and is an argument of `Tensor.type`."""

    is_cuda, is_sparse, layout = True, False, torch.strided
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        given = args[0] if args and isinstance(args[0], Tensor) else getattr(torch, cls.__name__)(*args)
        return given.to("tpu" if device is None else device, cls.dtype)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and x.device.type == "tpu" and (x.dtype, x.layout) == (cls.dtype, cls.layout)


def legacy_types() -> dict[str, type]:
    names = [f"{kind}Tensor" for kind in _LEGACY_TYPES]
    return {x: _LegacyType(x, (), {"dtype": getattr(torch, x).dtype, "__module__": "torch.cuda"}) for x in names}


def legacy_sparse_type(dtype: torch.dtype) -> Callable[..., Tensor]:
    def make(indices: Tensor, values: Tensor, size: Any = None) -> Tensor:
        return torch.sparse_coo_tensor(indices, values, size, dtype=dtype, device="tpu", check_invariants=False)

    return make


def _dtype_of_cuda_type(kind: Any) -> torch.dtype | None:
    """None unless `kind` is such a type, or its name."""
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."), None)
    return kind.dtype if isinstance(kind, type) and getattr(kind, "is_cuda", False) else None  # type: ignore[attr-defined]


def set_default_tensor_type(kind: Any) -> None:
    dtype = _dtype_of_cuda_type(kind)
    if dtype:
        torch.set_default_dtype(dtype)
        translation.patch_tensor_constructor(lambda x: x.to(torch.get_default_device()))
    else:
        torch.set_default_tensor_type(kind)
    torch.set_default_device("tpu" if dtype else None)


def _type(original: Any) -> Callable[..., Any]:
    def type_(self: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        if dtype is None:
            name = original(self)
            return name.replace(".tpu.", ".cuda.") if callers.is_script_calling() else name
        if ours := _dtype_of_cuda_type(dtype):
            return self.to(self.device if self.device.type == "tpu" else "tpu", ours, non_blocking, **options)
        return original(self, dtype, non_blocking, **options)

    return type_


def _cuda(
    self: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = torch.preserve_format
) -> Tensor:
    summary.note(".cuda()", ".tpu()")
    device = torch.device("tpu" if device is None else device)
    if device.type != "tpu":
        raise RuntimeError(f"cuda(): expected a cuda device, got {device}")
    return self.to(device, non_blocking=non_blocking, memory_format=memory_format)


def tell_of_cuda(function: Callable[..., Any]) -> None:
    """Has one function of a library see the device as the script does."""
    code = inspect.unwrap(function).__code__
    _told_of_cuda[id(code)] = code


def _sees_cuda(code: CodeType) -> bool:
    if is_script := callers.owner_of(code) == callers.SCRIPT:
        summary.note("is_cuda, device.type", '"cuda" to the script alone')
    return is_script or id(code) in _told_of_cuda


def _note_device_name() -> bool:
    """PyTorch and the libraries make such devices for their own ends too, which is no news."""
    if is_script := callers.is_script_calling():
        summary.note('"cuda" devices', '"tpu"')
    return is_script


def install() -> None:
    _C.read_cuda_as_tpu(hidden_from_dynamo(_note_device_name))
    translation.patch_device_names(_sees_cuda, _C.set_type_attribute)
    translation.patch_cuda_method(_cuda)
    translation.replace(Tensor, "type", _type)
    after_import(translation.DYNAMO_TRANSLATOR, lambda module: translation.patch_dynamo(module, _sees_cuda))
