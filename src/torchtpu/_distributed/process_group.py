"""Registers the c10d backend "tpu_dist"."""

import atexit
from typing import Any

import torch.distributed as dist

from torchtpu import _C, _torch_compat
from torchtpu._distributed import fake_world
from torchtpu._runtime import startup
from torchtpu._targets import platforms, slices
from torchtpu._torch_compat import patches
from torchtpu._utils import waiting

NAME = "tpu_dist"


def register() -> None:
    if not dist.is_available():
        return
    for name in (NAME, "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu", "cpu"])
    patches.patch_process_groups(_choose_backend)


def _choose_backend(asked: str) -> str:
    """Ours is the default. In a rehearsal it replaces Gloo too, which would wait for the other ranks."""
    return NAME if asked == "undefined" or (_C.is_rehearsing() and "gloo" in asked) else asked


def _start_as_rank(store: Any, rank: int, size: int) -> None:
    """Without a launcher, as under mp.spawn, only the first group tells that this process is one rank of several."""

    def is_alone_on_chips() -> bool:
        layout = platforms.current().layout
        return size > 1 and not _C.is_rehearsing() and layout is not None and not layout.has_peers

    if is_alone_on_chips() and not platforms.pinned and not dist.is_initialized():
        joining = waiting.in_background(lambda: slices.join(store, rank, size))
        waiting.wait_for(joining, "the other ranks", lambda: f"All {size} must call init_process_group().")
    if is_alone_on_chips():
        raise RuntimeError(
            f"this process has its chips to itself, and cannot be one of {size} ranks. Use torchrun, or set LOCAL_RANK "
            "and WORLD_SIZE, or call init_process_group() before anything else uses the device, even set_device()"
        )
    startup.start()


def _create(options: Any, _backend_options: object) -> Any:
    store, rank, size, timeout = options.store, options.group_rank, options.group_size, options.timeout
    _start_as_rank(store, rank, size)
    if _C.platform_name() not in ("cpu", "tpu"):
        raise RuntimeError(f"{NAME} needs a TPU or the CPU plugin, got the platform {_C.platform_name()}")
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
