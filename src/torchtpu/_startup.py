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
        _C.start()
        if _started:
            return
        _C.set_fallback_is_error(_environment.choice("TORCH_TPU_FALLBACK", ("warn", "error"), "warn") == "error")
        _modes.apply_environment()
        _install_line_finder()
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


def _mark_step(ended: bool) -> None:
    if not torch.compiler.is_compiling():
        _C.set_step_ended(ended)


def _install_line_finder() -> None:
    internals = [os.path.dirname(torch.__file__), os.path.dirname(__file__)]
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    _C.install_line_finder([path + os.sep for path in internals], [path + os.sep for path in libraries] + ["<frozen"])
