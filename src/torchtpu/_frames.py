"""Whose code a Python frame runs."""

import functools
import os
import site
import sysconfig
import tempfile
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

INTERNALS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))


@functools.cache
def libraries() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), "torchinductor_")
    return (*(folder + os.sep for folder in folders), generated, "<frozen", "<eval_with_key>")


def _never_compile(function: Callable[..., Any]) -> None:
    """Nor what it calls. Unlike `torch.compiler.disable`, this does not import Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def hidden_from_dynamo(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what the core calls in the middle of an op."""

    def hidden(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    _never_compile(hidden)
    return hidden


def between_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what users call: compiled code breaks its graph there, and runs it as it is."""
    _never_compile(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


def constant_in_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a question whose answer never changes: it is asked once, while compiling."""
    _never_compile(function)
    vars(function)["_dynamo_marked_constant"] = True
    return function
