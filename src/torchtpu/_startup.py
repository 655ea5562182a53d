"""What happens at import, which is little, and at the device's first use, which is the rest."""

import atexit
import os
import site
import sys
import sysconfig
import threading

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtpu import _C, _environment, _modes, _platform

_lock = threading.RLock()
_started = False


def _choose_platform() -> _C.Platform:
    platform = _platform.choose()
    return _C.Platform(platform.plugin, platform.options, platform.device_count, platform.problem)


def prepare() -> None:
    _C.set_platform_chooser(_choose_platform)


def has_started() -> bool:
    return _started


def start() -> None:
    global _started
    with _lock:
        _start_plugin()
        if _started:
            return
        _C.set_fallback_is_error(_environment.choice("TORCH_TPU_FALLBACK", ("warn", "error"), "warn") == "error")
        _modes.apply_environment()
        _install_interpreter()
        _print_on_the_host()
        _C.register_lowerings()

        from torchtpu import _decompositions

        _decompositions.register()
        # Several optimizers that step one after another are one step.
        register_optimizer_step_pre_hook(lambda *_: _mark_step(ended=False))
        register_optimizer_step_post_hook(lambda *_: _mark_step(ended=True))
        atexit.register(_C.drain)
        _started = True
        if announcement := _platform.choose().announcement:
            print(announcement, file=sys.stderr)


def _start_plugin() -> None:
    # The CPU plugin reads this as it loads, and would otherwise log its options.
    is_ours = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    try:
        _C.start()
    finally:
        if is_ours:
            del os.environ["TF_CPP_MIN_LOG_LEVEL"]


def _print_on_the_host() -> None:
    """Formatting a tensor runs a dozen ops. PyTorch moves it to the CPU first only for a fixed list of devices."""
    format_values = torch._tensor_str._tensor_str

    def format_on_the_host(tensor: torch.Tensor, indent: int) -> str:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return format_values(tensor.cpu() if is_plain and tensor.device.type == "tpu" else tensor, indent)

    torch._tensor_str._tensor_str = format_on_the_host


def _mark_step(ended: bool) -> None:
    if not torch.compiler.is_compiling():
        _C.set_step_ended(ended)


def _install_interpreter() -> None:
    internals = [os.path.dirname(torch.__file__), os.path.dirname(__file__)]
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    _C.install_interpreter([path + os.sep for path in internals], [path + os.sep for path in libraries] + ["<frozen"])
