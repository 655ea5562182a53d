"""`torch.tpu.profiler`: names for parts of a trace. `torch.profiler` takes the trace itself."""

import contextlib
from collections.abc import Iterator

from torchtpu._torch_compat import causes_graph_break
from torchtpu.tpu import nvtx

__all__ = ["profile", "start", "stop"]

_started: list[int] = []


@causes_graph_break
def start() -> None:
    """Begins the range "torch.tpu.profiler". As with CUDA, nothing is recorded unless a profiler is running."""
    if not _started:
        _started.append(nvtx.range_start("torch.tpu.profiler"))


@causes_graph_break
def stop() -> None:
    if _started:
        nvtx.range_end(_started.pop())


@contextlib.contextmanager
def profile() -> Iterator[None]:
    start()
    try:
        yield
    finally:
        stop()
