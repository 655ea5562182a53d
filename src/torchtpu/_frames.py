"""Whose code a Python frame runs."""

import functools
import os
import site
import sysconfig
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

INTERNALS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))


@functools.cache
def libraries() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return (*(folder + os.sep for folder in folders), "<frozen", "<eval_with_key>")


def hidden_from_dynamo(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what the core calls in the middle of an op. Unlike `torch.compiler.disable`, it does not import Dynamo."""

    def hidden(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hidden.__code__, frames._FrameExecStrategy(skip, skip))
    return hidden
