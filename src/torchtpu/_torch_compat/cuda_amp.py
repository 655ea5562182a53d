"""Patches that warn of mixed precision for CUDA in a program on the device, where it does nothing.

They change nothing else, and no attribute of `torch.cuda`, whose classes derive from the ones here.
"""

import functools
import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import autocast_mode, grad_scaler

from torchtpu._torch_compat import _never_compile, causes_graph_break, tree_leaves

_TORCH = os.path.dirname(torch.__file__) + os.sep
_WRAPPERS = os.path.dirname(__file__) + os.sep
_OR_ELSE = "or start the script with `torchtpu run`"
_REGION = (
    f'autocast("cuda") has no effect on tpu tensors, which keep their precision. Write autocast("tpu"), {_OR_ELSE}'
)
_GUARD = (
    'autocast("cuda", enabled=False) does not turn off the autocast("tpu") around it, so tpu tensors are still cast. '
    f'Write autocast("tpu", enabled=False), {_OR_ELSE}'
)
_SCALER = (
    f'a GradScaler for "cuda" is disabled here, and does not scale tpu tensors. Write GradScaler("tpu"), {_OR_ELSE}'
)
_said: set[str] = set()


def _say_once(message: str, file: str, line: int) -> None:
    if message not in _said:
        _said.add(message)
        warnings.warn_explicit(message, UserWarning, file, line)


def _warn_past_wrappers(message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
    """PyTorch's own warnings must still name its caller, and not a wrapper of ours."""
    while sys._getframe(stacklevel).f_code.co_filename.startswith(_WRAPPERS):
        stacklevel += 1
    warnings.warn(message, category, stacklevel + 1, **options)


def _authors_line(frame: Any) -> tuple[str, int] | None:
    """Where an `autocast` that `frame` makes was written, or None if PyTorch makes it to restore a state."""
    while frame.f_code.co_filename.startswith((_WRAPPERS, os.path.join(_TORCH, "cuda", "amp"))):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    is_traced = frame.f_code.co_name == "_enter_autocast" and "_dynamo.variables" in frame.f_back.f_globals["__name__"]
    if is_traced and (stack := torch._guards.TracingContext.extract_stack()):
        file, line = stack[-1].filename, stack[-1].lineno
    return None if file.startswith(_TORCH) else (file, line)


def patch_autocast(is_in_use: Callable[[], bool]) -> None:
    """Without CUDA the object forgets whether it was to be enabled, and a decorator is made before any tensor is."""
    autocast: Any = torch.autocast
    initialize, enter, leave = autocast.__init__, autocast.__enter__, autocast.__exit__

    def check(region: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or region.device != "cuda" or not is_in_use():
            return
        is_wanted, place = getattr(region, "_as_written", (False, None))
        if place and is_wanted != torch.is_autocast_enabled("tpu"):
            _say_once(_REGION if is_wanted else _GUARD, *place)

    @functools.wraps(initialize)
    def initialize_and_note(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        initialize(self, device_type, dtype, enabled, cache_enabled)
        if device_type == "cuda" and not torch.compiler.is_dynamo_compiling():
            self._as_written = bool(enabled), _authors_line(sys._getframe())

    @functools.wraps(enter)
    def check_and_enter(self: Any) -> Any:
        check(self)
        return enter(self)

    @functools.wraps(leave)
    def leave_and_check(self: Any, exc_type: Any, exc_val: Any, exc_tb: Any) -> Any:
        result = leave(self, exc_type, exc_val, exc_tb)
        if exc_type is None:  # The region may have held the device's first use.
            check(self)
        return result

    for wrapper in (initialize_and_note, check_and_enter, leave_and_check):
        _never_compile(wrapper)
    autocast.__init__, autocast.__enter__, autocast.__exit__ = initialize_and_note, check_and_enter, leave_and_check
    vars(autocast_mode)["warnings"] = types.SimpleNamespace(warn=_warn_past_wrappers)


def patch_grad_scaler() -> None:
    """Without CUDA a scaler for it disables itself, and small float16 gradients then underflow."""
    scaler: Any = grad_scaler.GradScaler
    initialize, scale = scaler.__init__, scaler.scale

    @functools.wraps(initialize)
    def initialize_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        is_wanted = args[5] if len(args) > 5 else kwargs.get("enabled", True)
        self._is_disabled_unasked = bool(is_wanted) and not self._enabled

    @causes_graph_break  # As the original does.
    @functools.wraps(scale)
    def check_and_scale(self: Any, outputs: Any) -> Any:
        is_suspect = getattr(self, "_is_disabled_unasked", False)
        if is_suspect and any(isinstance(x, torch.Tensor) and x.device.type == "tpu" for x in tree_leaves(outputs)):
            caller = sys._getframe(1)
            _say_once(_SCALER, caller.f_code.co_filename, caller.f_lineno)
        return scale(self, outputs)

    scaler.__init__, scaler.scale = initialize_and_note, check_and_scale
    vars(grad_scaler)["warnings"] = types.SimpleNamespace(warn=_warn_past_wrappers)
