"""What the profiler, `explain` and the noting of lines add to a step, in turns with the same step without them."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from host import make_step, seconds, tpu
from torch.profiler import profile

from torchtpu import _C


def cost(name: str, tool: Callable[[], Any], steps: int, rounds: int) -> float:
    step = make_step(name)

    def turn(context: Any) -> float:
        with context:
            return seconds(lambda: [step().item() for _ in range(steps)])

    return statistics.median(turn(tool()) / turn(contextlib.nullcontext()) for _ in range(rounds)) - 1


@contextlib.contextmanager
def no_lines() -> Iterator[None]:
    """Ops and tensors note the user's line even while no tool is on. All else that the tools cost then is a flag."""
    _C.set_finds_places(False)
    try:
        yield
    finally:
        _C.set_finds_places(True)


if __name__ == "__main__":
    print(f"the profiler adds {cost('llama', profile, 2, 15):.1%} to a llama step")
    print(f"explain adds {cost('mlp', tpu.explain, 10, 200):.1%} to an mlp step")
    print(f"noting lines takes {-cost('mlp', no_lines, 4, 3000):.2%} of an mlp step")
