"""Patches that keep a program for the CPU from starting the device, which would take the chips and spoil forks.

Once there is an accelerator, PyTorch prepares it in many places, whether or not any tensor is on it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes


def patch_queries(current_device: Callable[[], int], current_stream: Callable[[int], torch.Stream]) -> None:
    """`torch.accelerator` starts the device to tell which device and stream are current.

    Dynamo asks before it compiles anything, and so do `synchronize`, benchmarks and a DataLoader that pins memory.
    """
    core: Any = torch._C
    core._accelerator_getDeviceIndex = lambda: current_device()
    core._accelerator_getStream = lambda index: current_stream(index)


def patch_pinning_thread() -> None:
    """A DataLoader's thread for pinning selects a device, which starts it. Our pinned memory belongs to none."""
    core: Any = torch._C
    select = core._accelerator_setDeviceIndex

    def select_unless_pinning(index: int) -> None:
        caller = sys._getframe(1).f_back  # That of `torch.accelerator.set_device_index`.
        is_pinning = caller is not None and caller.f_code.co_name == "_pin_memory_loop"
        if not is_pinning or index != core._accelerator_getDeviceIndex():
            select(index)

    core._accelerator_setDeviceIndex = select_unless_pinning


def patch_first_fake_tensor(start: Callable[[], None]) -> None:
    """Compiled code may be the first to use the device, and must be traced with the rules that `start` registers."""
    original = vars(FakeTensor)["__new__"]

    @functools.wraps(original.__func__)
    def new(*args: Any, **kwargs: Any) -> FakeTensor:
        fake = original(*args, **kwargs)
        if fake.fake_device.type == "tpu" and torch._guards.CompileContext.try_get():
            with _disable_current_modes():
                start()
            FakeTensor.__new__ = original  # type: ignore[method-assign]
        return fake

    FakeTensor.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]


def patch_backward(prepare: Callable[[], None]) -> None:
    """No hook comes before autograd starts its threads for the device. `prepare` runs before each backward pass."""
    original = torch.autograd._make_grads

    @functools.wraps(original)
    def make_grads(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            prepare()
        return original(*args, **kwargs)

    torch.autograd._make_grads = make_grads


def patch_checkpoint_writer(filesystem: Any, is_in_use: Callable[[], bool]) -> None:
    """`torch.distributed.checkpoint` reads even CPU tensors on a stream of the accelerator, and waits for that."""
    overlapping = filesystem._OverlappingCpuLoader

    class Loader(overlapping):  # type: ignore[misc, valid-type]
        def __new__(cls, resolve_fun: Any, *_args: Any, **_kwargs: Any) -> Any:
            is_needless = torch._utils._get_available_device_type() == "tpu" and not is_in_use()
            return filesystem._SerialCpuLoader(resolve_fun) if is_needless else object.__new__(cls)

    filesystem._OverlappingCpuLoader = Loader


def patch_barrier() -> None:
    """`barrier` takes its `device_ids` for the accelerator's, and fails in a group of Gloo, which ignores them."""
    dist: Any = torch.distributed
    original = dist.barrier

    @functools.wraps(original)
    def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        if device_ids is not None and isinstance(meant := group or dist.group.WORLD, dist.ProcessGroup):
            types = {device.type for device in meant._device_types}
            device_ids = None if types and "tpu" not in types else device_ids
        return original(group, async_op, device_ids, *args, **kwargs)

    dist.barrier = dist.distributed_c10d.barrier = barrier
