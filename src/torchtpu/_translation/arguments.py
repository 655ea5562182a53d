"""Translates CUDA where a function takes it as a word, and makes no `torch.device` of it."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

from torchtpu._distributed import process_group
from torchtpu._torch_compat import patches, translation
from torchtpu._translation import callers, summary
from torchtpu._utils import environment
from torchtpu._utils.imports import after_import

Arguments = dict[str, Any]


def _respelled(location: Any, old: str = "cuda", new: str = "tpu") -> Any:
    return re.sub(f"^{old}(?=:|$)", new, location) if isinstance(location, str) else location


def _device_type(parameter: str, what: str) -> Callable[[Arguments], None]:
    def translate(arguments: Arguments) -> None:
        if (ours := _respelled(arguments[parameter])) != arguments[parameter]:
            arguments[parameter] = ours
            if arguments.get("enabled", True):
                summary.note(what, 'the same for "tpu"')

    return translate


def _autocast(arguments: Arguments) -> None:
    if isinstance(name := arguments["device_type"], str) and _respelled(name) != name:
        arguments["device_type"] = "tpu"
        if arguments["enabled"] and callers.is_script_calling():
            dtype = arguments["dtype"] or torch.get_autocast_dtype("tpu")
            advice = ", although a TPU is faster in bfloat16" if dtype == torch.float16 else ""
            summary.note("autocast", f'{str(dtype).removeprefix("torch.")} on "tpu"{advice}')


def _map_location(given: Any) -> Any:
    """A checkpoint may come from a GPU or from the device, and the script knows both by CUDA's name."""
    if isinstance(given, dict):
        return {_respelled(old): new for old, new in given.items()} | given
    if callable(given) and callers.is_script_calling():
        return lambda storage, location: given(storage, _respelled(location, "tpu", "cuda"))
    return given


def _restore(storage: Any, location: str) -> Any:
    if (ours := _respelled(location)) == location:
        return None
    summary.note("torch.load to CUDA", 'to "tpu"')
    return torch.serialization.default_restore_location(storage, ours)


def _backend(asked: str) -> str:
    ours = process_group.NAME if asked == "nccl" else re.sub(r"\bcuda:\w+", f"tpu:{process_group.NAME}", asked)
    if ours != asked:
        summary.note(f'backend "{asked}"', f'"{ours}"')
    return ours


def _spawning(start: Any) -> Callable[..., Any]:
    """As under torchrun, the CPU plugin shows a device for each worker."""

    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
        count = min(max(nprocs, torch.accelerator.device_count()), 127)
        with environment.setting(environment.unless_set({"TORCH_TPU_CPU_DEVICES": str(count)})):
            return start(fn, args, nprocs, *rest, **options)

    return start_processes


def _activities(arguments: Arguments) -> None:
    def ours(activity: Any) -> Any:
        if isinstance(activity, dict):  # It names kinds of events, of which CUDA's mean nothing here.
            return ours(ProfilerActivity.CUDA) if list(activity) == [ProfilerActivity.CUDA] else activity
        if activity != ProfilerActivity.CUDA:
            return activity
        summary.note("ProfilerActivity.CUDA", "PrivateUse1")
        return ProfilerActivity.PrivateUse1

    if arguments["activities"] is not None:
        arguments["activities"] = list(map(ours, arguments["activities"]))


def _profiled_device(arguments: Arguments) -> None:
    if arguments.get("use_cuda") or arguments["use_device"] == "cuda":
        arguments.pop("use_cuda", None)
        arguments["use_device"] = "tpu"


def _compile_backend(arguments: Arguments) -> None:
    if arguments["backend"] == "cudagraphs":
        arguments["backend"] = "tpu"
        summary.note('backend "cudagraphs"', '"tpu"')


def _data_parallel(arguments: Arguments) -> None:
    """With one GPU it moves its module there, and scripts rely on that."""
    if isinstance(module := arguments["module"], torch.nn.Module):
        module.to((arguments["device_ids"] or ["tpu"])[0])
        summary.note("DataParallel", "the whole batch on one device")


def _dispatch_key(arguments: Arguments) -> None:
    if arguments["dispatch_key"] in ("CUDA", "AutogradCUDA", "AutocastCUDA") and callers.is_script_calling():
        arguments["dispatch_key"] = arguments["dispatch_key"].replace("CUDA", "PrivateUse1")


def install() -> None:
    translate = translation.translate_arguments
    translate(torch.autocast, "__init__", _autocast)
    # CUDA's autocast takes float32 too, and scripts use that to cast up within a region of less precision.
    tpu = torch.get_device_module("tpu")
    translation.replace(tpu, "get_amp_supported_dtype", lambda original: lambda: [*original(), torch.float32])
    translation.patch_autocast_inputs()
    translate(torch.amp.GradScaler, "__init__", _device_type("device", "GradScaler"))
    translate(torch.random, "fork_rng", _device_type("device_type", "fork_rng"))
    translation.patch_map_location(_map_location)
    torch.serialization.register_package(19, lambda _: None, _restore)  # CUDA's own has the priority 20.
    translation.patch_profiler_activities(_activities)
    translate(torch.autograd.profiler.profile, "__init__", _profiled_device)
    translation.patch_compile_backend(_compile_backend)
    translate(torch.nn.DataParallel, "__init__", _data_parallel)
    # The script's own op for CUDA may be plain PyTorch. A library's is a kernel, and may have a portable twin.
    translation.patch_kernel_keys(callers.is_script_calling)
    translate(torch.library.Library, "impl", _dispatch_key)
    after_import("torch.multiprocessing.spawn", lambda x: translation.replace(x, "start_processes", _spawning))
    translation.replace(torch.multiprocessing, "start_processes", _spawning)
    if dist.is_available():
        patches.patch_process_groups(_backend)
        translation.patch_gloo_groups(f"cpu:gloo,tpu:{process_group.NAME}")  # Gloo takes CUDA's tensors, but not ours.
        translation.patch_default_timeout()
        mesh = _device_type("device_type", "DeviceMesh")
        after_import("torch.distributed.device_mesh", lambda x: translate(x.DeviceMesh, "__init__", mesh))
        scaler = _device_type("device", "GradScaler")
        after_import(
            "torch.distributed.fsdp.sharded_grad_scaler", lambda x: translate(x.ShardedGradScaler, "__init__", scaler)
        )
