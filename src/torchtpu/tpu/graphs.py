"""`torch.tpu.graphs`: `torch.accelerator.Graph`, with the interface of CUDA graphs."""

import contextlib
import itertools
from typing import Any, TypeVar

import torch

from torchtpu.tpu._devices import init
from torchtpu.tpu._streams import Stream, is_current_stream_capturing

__all__ = ["TPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing", "make_graphed_callables"]

_Pool = tuple[int, int]
_Callables = TypeVar("_Callables")

_pools = itertools.count(1)


def graph_pool_handle() -> _Pool:
    """A token only. A graph holds no temporaries between replays, so all graphs share their memory in any case."""
    return 0, next(_pools)


class TPUGraph:
    """The counterpart of `torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph: bool = False) -> None:
        if not hasattr(torch.accelerator, "Graph"):
            raise RuntimeError(
                f"TPUGraph(): expected torch 2.12 or later, got {torch.__version__}, which has no "
                "torch.accelerator.Graph; upgrade it, or use torch.compile"
            )
        init()
        self._graph: Any = torch.accelerator.Graph(keep_graph)

    def _configured(self, pool: _Pool | None, capture_error_mode: str) -> Any:
        self._graph.graph_pool, self._graph.capture_error_mode = pool, capture_error_mode
        return self._graph

    def capture_begin(
        self, pool: _Pool | None = None, capture_error_mode: str = "global", check_input_liveness: bool = False
    ) -> None:
        """There is no liveness to check, since a graph keeps its inputs alive."""
        self._configured(pool, capture_error_mode).capture_begin()

    def capture_end(self) -> None:
        self._graph.capture_end()

    def instantiate(self) -> None:
        self._graph.instantiate()

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()

    def pool(self) -> _Pool:
        return self._graph.pool()

    def enable_debug_mode(self) -> None:
        self._graph.enable_debug_mode()

    def debug_dump(self, debug_path: str) -> None:
        self._graph.debug_dump(debug_path)

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from each generator that its capture used, registered or not."""


class graph:
    """A context that captures its block into `cuda_graph`, on `stream` or else on a side stream."""

    def __init__(
        self,
        cuda_graph: TPUGraph,
        pool: _Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        enable_annotations: bool = False,
        check_input_liveness: bool = False,
    ) -> None:
        if not isinstance(cuda_graph, TPUGraph):
            raise TypeError(f"graph(): expected a torch.tpu.TPUGraph, got {type(cuda_graph).__name__}")
        self.cuda_graph, self.capture_stream = cuda_graph, Stream() if stream is None else stream
        self._options = pool, capture_error_mode

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.capture_stream)
            stack.enter_context(self.cuda_graph._configured(*self._options))
            self._stack = stack.pop_all()

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)


def make_graphed_callables(
    callables: _Callables,
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: _Pool | None = None,
    capture_error_mode: str = "global",
    enable_annotations: bool = False,
) -> _Callables:
    """Gives `callables` as they are. Their ops join the one program of their step, which replays would cut apart."""
    each = callables if isinstance(callables, tuple) else (callables,)
    if refused := [type(x).__name__ for x in each if not callable(x)]:
        raise TypeError(f"make_graphed_callables(): expected a callable or a tuple of them, got {refused[0]}")
    if isinstance(callables, tuple) and len(sample_args) != len(each):
        raise ValueError(
            f"make_graphed_callables(): expected {len(each)} tuples of sample arguments, got {len(sample_args)}"
        )
    return callables
