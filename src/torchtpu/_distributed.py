"""Registers the c10d backend "tpu_dist", and lets a rehearsal play all ranks in one process."""

import atexit
import contextlib
import datetime
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchtpu import _C, _slices

NAME = "tpu_dist"

_played: list[int] = []


def register() -> None:
    if not dist.is_available():
        return
    for name in (NAME, "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu", "cpu"])
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_with_our_default(size: int, rank: int, ranks: list[int], backend: str, *rest: Any, **options: Any) -> Any:
        # Given no name, PyTorch would pick us for tpu tensors alone, and call the group one of Gloo.
        if backend == "undefined" or (_C.is_rehearsing() and "gloo" in backend):
            backend = NAME
        group, store = make_group(size, rank, ranks, backend, *rest, **options)
        # It finds no default for a list such as "cpu:gloo,tpu:tpu_dist" once any outside backend is registered.
        if isinstance(group, dist.ProcessGroup) and "gloo" in backend and group.name() == "undefined":
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        return group, store

    c10d._new_process_group_helper = make_with_our_default  # type: ignore[assignment]


def _create(options: Any, _backend_options: object) -> Any:
    from torchtpu import _startup

    _startup.start()
    if _C.platform_name() not in ("cpu", "tpu"):
        raise RuntimeError(f"{NAME} needs a TPU or the CPU plugin, got the platform {_C.platform_name()}")
    store, rank, size, timeout = options.store, options.group_rank, options.group_size, options.timeout
    if is_played := _C.is_rehearsing():
        _played.append(size)

    def make_host_backend(name: str) -> Any:
        if is_played:
            return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, timeout)

    backend = _C.make_backend(options, "" if is_played else _slices.own_address(), make_host_backend)
    atexit.unregister(_C.shut_down_backends)
    atexit.register(_C.shut_down_backends)
    return backend


@contextlib.contextmanager
def playing(world_size: int, local_size: int) -> Iterator[list[int]]:
    """As if under torchrun, as rank 0. Gives a list of the sizes of the groups that the block has joined."""
    global _played
    joined = _played = []
    if not dist.is_available():
        yield joined
        return

    def meet_nobody(_url: str, rank: int, size: int, timeout: datetime.timedelta) -> Iterator[tuple[Any, int, int]]:
        yield dist.HashStore(), max(rank, 0), world_size if size < 0 else size

    variables = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": local_size}
    named = {name: str(value) for name, value in variables.items()} | {"MASTER_ADDR": "localhost", "MASTER_PORT": "0"}
    before = {name: os.environ.get(name) for name in named}
    if world_size > 1:
        os.environ.update(named)
    meet, c10d.rendezvous = c10d.rendezvous, meet_nobody  # type: ignore[assignment]
    report_exception = sys.excepthook  # Joining a world has it name the rank.
    had_world = dist.is_initialized()
    try:
        yield joined
    finally:
        c10d.rendezvous = meet
        sys.excepthook = report_exception if joined else sys.excepthook
        if joined and not had_world and dist.is_initialized():
            dist.destroy_process_group()
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
