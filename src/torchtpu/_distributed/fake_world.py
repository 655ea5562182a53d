"""Lets a rehearsal run a distributed script in one process, as rank 0 of a world whose other ranks do not exist."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from torchtpu._torch_compat import patches

_group_sizes: list[int] = []


def record_group(size: int) -> None:
    _group_sizes.append(size)


@contextlib.contextmanager
def as_rank_zero(world_size: int, local_size: int) -> Iterator[list[int]]:
    """As if under torchrun, as rank 0. Gives a list of the sizes of the groups that the block has joined."""
    global _group_sizes
    joined = _group_sizes = []
    if not dist.is_available():
        yield joined
        return

    def rendezvous(_url: str, rank: int, size: int, timeout: datetime.timedelta) -> Iterator[tuple[Any, int, int]]:
        yield dist.HashStore(), max(rank, 0), world_size if size < 0 else size

    variables = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": local_size}
    named = {name: str(value) for name, value in variables.items()} | {"MASTER_ADDR": "localhost", "MASTER_PORT": "0"}
    before = {name: os.environ.get(name) for name in named}
    if world_size > 1:
        os.environ.update(named)
    excepthook = sys.excepthook  # `init_process_group` wraps it, to print the rank.
    had_world = dist.is_initialized()
    try:
        with patches.patched_rendezvous(rendezvous):
            yield joined
    finally:
        sys.excepthook = excepthook if joined else sys.excepthook
        if joined and not had_world and dist.is_initialized():
            dist.destroy_process_group()
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
