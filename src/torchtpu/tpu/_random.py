"""Seeds and random state. None of this loads the plugin."""

from collections.abc import Iterable

import torch

from torchtpu import _C
from torchtpu._torch_compat import causes_graph_break
from torchtpu.tpu._devices import Device, device_count, index_of


def _generator(device: Device = None) -> torch.Generator:
    return _C.default_generator(index_of(device))


@causes_graph_break
def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


@causes_graph_break
def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


@causes_graph_break
def seed() -> None:
    _generator().seed()


@causes_graph_break
def seed_all() -> None:
    manual_seed_all(_generator().seed())


@causes_graph_break
def initial_seed() -> int:
    return _generator().initial_seed()


@causes_graph_break
def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    return _generator(device).get_state()


@causes_graph_break
def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    _generator(device).set_state(new_state.contiguous())


@causes_graph_break
def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


@causes_graph_break
def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
