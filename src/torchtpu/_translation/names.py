"""Gives the names of `torch.cuda`, and those of other modules that speak of CUDA, their meaning on the device."""

import contextlib
import dataclasses
import importlib
import inspect
from collections.abc import Callable
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torchtpu import _C
from torchtpu._distributed import process_group
from torchtpu._torch_compat import assume_constant_result, causes_graph_break, translation
from torchtpu._translation import callers, kernels, summary, tensors

# Scripts choose bfloat16 and TF32 by these, so the device passes for the first GPU that had both, an A100.
_CAPABILITY, _CUDA, _CUDNN, _NCCL = (8, 0), "12.8", 91002, (2, 27, 3)

# A library that got CUDA's answer to one of these would go on to code that only CUDA can run.
_QUESTIONS = {
    "device_count",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "is_tf32_supported",
}
_SUBMODULES = ("graphs", "memory", "nvtx", "profiler", "random", "streams")


def _tpu() -> Any:
    return torch.get_device_module("tpu")


def _give(module: ModuleType, name: str, value: Any, to_libraries: bool = False) -> None:
    """Has `module.name` be `value` to the script."""
    original = getattr(module, name)

    def caller_of(code: CodeType) -> str:
        caller = callers.owner_of(code)
        if caller == callers.SCRIPT and not name.startswith("_"):
            summary.note(f"{module.__name__}.{name}".removeprefix("torch."))
        return caller

    values = {callers.TORCH: original, callers.LIBRARY: value if to_libraries else original, callers.SCRIPT: value}
    translation.vary_by_caller(module, name, values, caller_of)


def _constant(value: Any) -> Callable[..., Any]:
    return assume_constant_result(lambda *_args, **_kwargs: value)


def _refusal(name: str, advice: str = "The reference lists what torch.tpu has.") -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(kernels.lacking(name, advice))

    return causes_graph_break(refuse)


def _give_counterparts(cuda: ModuleType, ours: ModuleType) -> None:
    for name, original in list(vars(cuda).items()):
        is_own = str(getattr(original, "__module__", "")).startswith("torch.cuda") and callable(original)
        if name.startswith("_") or not is_own:
            continue
        if counterpart := getattr(ours, name.replace("CUDA", "TPU"), None):
            _give(cuda, name, counterpart, to_libraries=name not in _QUESTIONS)
        elif inspect.isfunction(original):
            _give(cuda, name, _refusal(f"{cuda.__name__}.{name}"))
        elif inspect.isclass(original) and not issubclass(original, BaseException):
            _give(cuda, name, type(name, (), {"__new__": _refusal(f"{cuda.__name__}.{name}")}))


@causes_graph_break
def set_device(device: torch.device | str | int) -> None:
    """It starts nothing: a spawned worker finds its chip only in `init_process_group`, which scripts call later."""
    index = device if isinstance(device, int) else torch.device(device).index
    if not _tpu().is_initialized() and index in range(_tpu().device_count()):
        _C.choose_device(index)
    else:
        _tpu().set_device(device)


@assume_constant_result
def get_device_properties(device: torch.device | str | int | None = None) -> SimpleNamespace:
    ours = _tpu().get_device_properties(device)
    fields = {field.name: getattr(ours, field.name) for field in dataclasses.fields(ours)}
    return SimpleNamespace(**{"multi_processor_count": 1} | fields, major=_CAPABILITY[0], minor=_CAPABILITY[1])


def _ignore_memory_fraction(fraction: float, device: Any = None) -> None:
    summary.note("set_per_process_memory_fraction", "nothing, as a chip serves one process")


def _give_torch_cuda() -> None:
    cuda, tpu = torch.cuda, _tpu()
    _give_counterparts(cuda, tpu)
    for name in _SUBMODULES:
        _give_counterparts(importlib.import_module(f"torch.cuda.{name}"), getattr(tpu, name))
    _give(cuda, "set_device", set_device, to_libraries=True)
    _give(cuda, "current_device", assume_constant_result(lambda: _C.current_device()), to_libraries=True)
    _give(cuda, "default_generators", property(lambda _: tpu.default_generators), to_libraries=True)
    # Reversible and checkpointed layers replay the device's random numbers only if this is true.
    _give(cuda, "_initialized", property(lambda _: tpu.is_initialized()), to_libraries=True)
    _give(cuda, "get_device_properties", get_device_properties)
    _give(cuda, "get_device_capability", _constant(_CAPABILITY))
    _give(cuda, "is_tf32_supported", _constant(True))
    _give(cuda, "get_arch_list", lambda: ["sm_{}{}".format(*_CAPABILITY)])
    _give(cuda, "set_per_process_memory_fraction", _ignore_memory_fraction)
    for name, kind in tensors.legacy_types().items():
        _give(cuda, name, kind)
        if hasattr(cuda.sparse, name):
            _give(cuda.sparse, name, tensors.legacy_sparse_type(getattr(torch, name).dtype))
    for name in ("_record_memory_history", "_dump_snapshot", "_snapshot"):  # PyTorch's own guides call these.
        _give(cuda.memory, name, _refusal(f"torch.cuda.memory.{name}", "Call torch.cuda.memory_summary()."))
    # PyTorch's C++ calls this before it touches a real CUDA device.
    _give(cuda, "_lazy_init", _refusal("A device or a type from before translate_cuda(), or this use of CUDA,"))
    _give(importlib.import_module("torch.cuda.nccl"), "version", _constant(_NCCL))


def _give_autocast_state() -> None:
    """Given no device, these mean CUDA."""
    is_enabled, set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
    for name, function in {
        "is_autocast_enabled": lambda device_type="tpu": is_enabled(device_type),
        "set_autocast_enabled": lambda *args: set_enabled(*("tpu", *args)[-2:]),
        "get_autocast_gpu_dtype": lambda: torch.get_autocast_dtype("tpu"),
        "set_autocast_gpu_dtype": lambda dtype: torch.set_autocast_dtype("tpu", dtype),
    }.items():
        _give(torch, name, function, to_libraries=True)


def get_backend(group: Any = None) -> str:
    return dist.get_backend(group).replace(process_group.NAME, "nccl").replace("tpu:", "cuda:")


def install() -> None:
    _give_torch_cuda()
    _give_autocast_state()
    _give(torch, "set_default_tensor_type", tensors.set_default_tensor_type)
    _give(torch.version, "cuda", torch.version.cuda or _CUDA)
    _give(torch.backends.cuda, "is_built", _constant(True))
    _give(torch.backends.cuda, "is_flash_attention_available", _constant(True))
    _give(torch.backends.cudnn, "is_available", _constant(True))
    _give(torch.backends.cudnn, "version", _constant(_CUDNN))
    _give(torch.autograd.profiler, "emit_nvtx", lambda *_args, **_kwargs: contextlib.nullcontext())
    if dist.is_available():
        _give(dist, "is_nccl_available", _constant(True))
        _give(dist, "get_backend", get_backend)
