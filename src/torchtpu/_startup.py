"""What happens at import, which is little, and at the device's first use, which is the rest."""

import contextlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtpu import _C, _adam, _distributed, _environment, _frames, _modes, _platform, _sgd

_lock = threading.RLock()
_started = False
_stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def _choose_platform() -> _C.Platform:
    platform = _platform.choose()
    return _C.Platform(
        platform.plugin, platform.options, platform.device_count, platform.problem, platform.repeats_device
    )


def prepare() -> None:
    _C.set_platform_chooser(_choose_platform)
    _compile_for_the_device()
    _distributed.register()


def _compile_for_the_device() -> None:
    """Plain `torch.compile` means Inductor, which has no working backend for the device."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def choose(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        from torchtpu._compile import backend

        return backend.tpu(graph, inputs) if backend.uses_tpu(graph) else inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = choose  # type: ignore[method-assign, assignment]


def has_started() -> bool:
    return _started


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the block, since ops that are half registered cannot be registered again."""
    handler = signal.getsignal(signal.SIGINT)
    if _started or threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def start() -> None:
    global _started
    with _lock, _uninterrupted():
        _start_plugin()
        if _started:
            return
        _C.set_fallback_is_error(_environment.choice("TORCH_TPU_FALLBACK", ("warn", "error"), "warn") == "error")
        _C.set_uses_kernels(_environment.flag("TORCH_TPU_KERNELS", True))
        _modes.apply_environment()
        open_stores()
        _C.install_interpreter(list(_frames.INTERNALS), list(_frames.libraries()))
        _print_on_the_host()
        _C.register_lowerings()

        from torchtpu import _decompositions, _late_errors
        from torchtpu._compile import fakes
        from torchtpu._inspection import notices, xprof
        from torchtpu._kernels import attention, ragged  # noqa: F401  (it adds a decomposition)

        notices.listen()
        xprof.install()
        _C.set_writer(_frames.hidden_from_dynamo(attention.write))
        _decompositions.register()
        fakes.register()
        _adam.install()
        _sgd.install()
        # Several optimizers that step one after another are one step.
        register_optimizer_step_pre_hook(_frames.hidden_from_dynamo(_begin_step))
        register_optimizer_step_post_hook(_frames.hidden_from_dynamo(_end_step))
        # Ops are only recorded, so autograd's thread for the device would buy nothing, and waking it takes time.
        torch.autograd.set_multithreading_enabled(False)
        _late_errors.install()
        _started = True
        if announcement := _platform.choose().announcement:
            print(announcement, file=sys.stderr)


def open_stores() -> None:
    from torchtpu import _bundle, _cache

    _C.set_stores(_cache.open_store(), *_bundle.open_stores())


def _start_plugin() -> None:
    _platform.claim_chips()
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

    def format_on_the_host(self: torch.Tensor, indent: int) -> str:
        is_plain = type(self) in (torch.Tensor, torch.nn.Parameter)
        return format_values(self.cpu() if is_plain and self.device.type == "tpu" else self, indent)

    torch._tensor_str._tensor_str = _frames.hidden_from_dynamo(format_on_the_host)


def _begin_step(optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
    if not torch.compiler.is_compiling():
        is_first = optimizer not in _stepped
        _stepped.add(optimizer)
        _C.begin_step(is_first and not optimizer.state)


def _end_step(*_arguments: object) -> None:
    if not torch.compiler.is_compiling():
        _C.end_step()
