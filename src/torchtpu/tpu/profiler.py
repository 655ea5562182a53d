"""`torch.tpu.profiler`: names for parts of a trace. `torch.profiler` takes the trace itself."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping

from torch.profiler import record_function

from torchtpu._torch_compat import ProfilerConfig, causes_graph_break
from torchtpu.tpu import nvtx

__all__ = ["TpuProfilerConfig", "named_scope", "profile", "start", "stop"]

_started: list[int] = []


class TpuProfilerConfig(ProfilerConfig):
    """An `experimental_config` for `torch.profiler.profile`. It sets nothing, and warns of what is not its default."""

    def __init__(
        self,
        *,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        python_tracer_level: int = 0,
        run_dir: os.PathLike[str] | str | None = None,
        worker_rank: str | None = None,
        experimental_options: Mapping[str, int | bool | str] | None = None,
        check_experimental_options: bool = True,
    ) -> None:
        super().__init__()
        levels = host_tracer_level, device_tracer_level, python_tracer_level
        if levels != (2, 1, 0) or run_dir or worker_rank or experimental_options:
            warnings.warn(
                "TpuProfilerConfig(): its options have no effect. The chip's trace is written, with the rank in its "
                "name, under plugins/profile/ beside the file of export_chrome_trace() or tensorboard_trace_handler()",
                stacklevel=2,
            )


def named_scope(name: str) -> record_function:
    """A context or a decorator, which is a range of the host's trace. Names that XProf could not show are refused."""
    if "@" in name or ":" in name or "" in name.split("/"):
        raise ValueError(f"named_scope(): expected a name without '@', ':' or an empty part between '/', got {name!r}")
    return nvtx.range(name)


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
