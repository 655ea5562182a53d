"""`torch.tpu.nvtx`: ranges and marks of the host, which show in a trace of `torch.profiler`."""

import functools
import itertools
import threading
from typing import Any

import torch
from torch.profiler import record_function

from torchtpu._torch_compat import causes_graph_break

__all__ = ["mark", "range", "range_end", "range_pop", "range_push", "range_start"]


class _Nested(threading.local):
    def __init__(self) -> None:
        self.ranges: list[int] = []


_nested = _Nested()
_open: dict[int, record_function] = {}
_ids = itertools.count(1)


@causes_graph_break
def range_start(msg: str) -> int:
    """Begins a range that any thread may end, and gives its id."""
    range_id = next(_ids)
    _open[range_id] = record_function(msg).__enter__()
    return range_id


@causes_graph_break
def range_end(range_id: int) -> None:
    if opened := _open.pop(range_id, None):
        opened.__exit__(None, None, None)


@causes_graph_break
def range_push(msg: str) -> int:
    """Begins a range within this thread's others, and gives its depth, from 0."""
    _nested.ranges.append(range_start(msg))
    return len(_nested.ranges) - 1


@causes_graph_break
def range_pop() -> int:
    """Ends this thread's innermost range, and gives its depth, or -1 if there is none."""
    if not _nested.ranges:
        return -1
    range_end(_nested.ranges.pop())
    return len(_nested.ranges)


def mark(msg: str) -> None:
    with record_function(msg):
        pass


class _Range(record_function):
    def __call__(self, function: Any) -> Any:
        """Each call gets a range of its own, which recursion, threads and Dynamo all need."""
        name = self.name

        @functools.wraps(function)
        def named(*args: Any, **kwargs: Any) -> Any:
            with record_function(name):
                return function(*args, **kwargs)

        return named


def range(msg: str, *args: object, **kwargs: object) -> record_function:
    """A context or a decorator, whose name is `msg.format(*args, **kwargs)`."""
    name = msg.format(*args, **kwargs) if args or kwargs else msg
    return record_function(name) if torch.compiler.is_compiling() else _Range(name)
