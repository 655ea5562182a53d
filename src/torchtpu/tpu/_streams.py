"""Streams and events. Programs run in the order issued, whatever the stream. On a side stream, reads overtake."""

import contextlib
import warnings
from typing import Any, Self

import torch

from torchtpu import _C
from torchtpu._torch_compat import causes_graph_break, privateuse1_device_type
from torchtpu.tpu._devices import Device, index_of, init


class Stream(torch.Stream):
    # No stream is pinned to the SparseCores. The compiler chooses the core for each op.
    is_dense, is_sparse = True, False

    def __new__(cls, device: Device = None, priority: int = 0, *, pinned: str | None = None, **identity: int) -> Self:
        if pinned not in (None, "dense", "sparse"):
            raise ValueError(f'Stream(): expected pinned to be None, "dense" or "sparse", got {pinned!r}')
        if pinned == "sparse":
            warnings.warn("Stream(): this is an ordinary stream; the compiler chooses each op's core", stacklevel=2)
        init()
        where: dict[str, Any] = identity or {"device": torch.device("tpu", index_of(device)), "priority": priority}
        return super().__new__(cls, **where)

    @property
    def priority(self) -> int:
        """As on CUDA, the nearest in `priority_range` to the one that was asked for."""
        return 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """The least and the greatest priority. No program overtakes another."""
        return 0, 0


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(torch.Event, metaclass=_EventType):
    """Makes a plain `torch.Event`, because its methods and Stream's take only the exact type."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Any:
        init()
        return torch.Event("tpu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)


def _stream(index: int, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=index, device_type=privateuse1_device_type())


@causes_graph_break
def current_stream(device: Device = None) -> Stream:
    index = index_of(device)
    return _stream(index, torch.accelerator.current_stream(index).stream_id)


@causes_graph_break
def default_stream(device: Device = None) -> Stream:
    return _stream(index_of(device), 0)


@causes_graph_break
def is_current_stream_capturing() -> bool:
    """Whether this thread's ops go into a `torch.accelerator.Graph`."""
    return _C.is_capturing()


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which `stream` is the current one. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> torch.Stream | None:
        return None if self.stream is None else self.stream.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self.stream is not None:
            self.stream.__exit__(*exception)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    if torch.compiler.is_compiling():  # Dynamo can resume a graph only inside the contexts that it knows.
        return contextlib.nullcontext() if stream is None else stream
    return StreamContext(stream)
