"""Registers the c10d backend "tpu_dist"."""

import atexit
from typing import Any

import torch.distributed as dist

from torchtpu import _C, _torch_compat
from torchtpu._distributed import fake_world
from torchtpu._runtime import startup
from torchtpu._targets import slices

NAME = "tpu_dist"


def register() -> None:
    if not dist.is_available():
        return
    for name in (NAME, "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu", "cpu"])
    _torch_compat.patch_process_groups(_choose_backend)


def _choose_backend(asked: str) -> str:
    """Ours is the default. In a rehearsal it replaces Gloo too, which would wait for the other ranks."""
    return NAME if asked == "undefined" or (_C.is_rehearsing() and "gloo" in asked) else asked


def _create(options: Any, _backend_options: object) -> Any:
    startup.start()
    if _C.platform_name() not in ("cpu", "tpu"):
        raise RuntimeError(f"{NAME} needs a TPU or the CPU plugin, got the platform {_C.platform_name()}")
    store, rank, size, timeout = options.store, options.group_rank, options.group_size, options.timeout
    if is_fake := _C.is_rehearsing():
        fake_world.record_group(size)

    def make_host_backend(name: str) -> Any:
        if is_fake:
            return _torch_compat.fake_process_group(rank, size)
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, timeout)

    backend = _C.make_backend(options, "" if is_fake else slices.own_address(), make_host_backend)
    atexit.unregister(_C.shut_down_backends)
    atexit.register(_C.shut_down_backends)
    return backend
