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


def patch_default_mesh(fsdp_init: Any, is_in_use: Callable[[], bool]) -> None:
    """Given no mesh, `fully_shard` would move a CPU model to the device, even in a group of Gloo."""
    make = fsdp_init.init_device_mesh

    def init_device_mesh(device_type: str, *args: Any, **kwargs: Any) -> Any:
        is_unasked = device_type == "tpu" and not is_in_use()  # A group that serves the device has started it.
        return make("cpu" if is_unasked else device_type, *args, **kwargs)

    fsdp_init.init_device_mesh = init_device_mesh


def patch_block_masks(flex: Any, is_in_use: Callable[[], bool]) -> None:
    """Given no device, the masks of `flex_attention` are made on ours, and attention on the CPU refuses them.

    They stay on the CPU until the device is in use, and so must then follow a query that is on it.
    """
    attend = flex.flex_attention

    def on_the_cpu_at_first(create: Any) -> Any:
        @functools.wraps(create)
        def create_ours(*args: Any, **kwargs: Any) -> Any:
            if len(args) <= 5 and kwargs.get("device") is None and not is_in_use():  # The sixth is the device.
                kwargs["device"] = "cpu"
            return create(*args, **kwargs)

        return create_ours

    @functools.wraps(attend)
    def flex_attention(
        query: Any, key: Any, value: Any, score_mod: Any = None, block_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        is_mask = isinstance(block_mask, flex.BlockMask)
        if is_mask and query.device.type == "tpu" and block_mask.kv_num_blocks.device.type == "cpu":
            block_mask = block_mask.to(query.device)
        return attend(query, key, value, score_mod, block_mask, *args, **kwargs)

    flex.create_block_mask, flex.create_mask = map(on_the_cpu_at_first, (flex.create_block_mask, flex.create_mask))
    flex.flex_attention = flex_attention


# For modules that `import torch` does not load.
PATCHES_OF_MODULES: dict[str, Callable[..., None]] = {
    "torch.distributed.checkpoint.filesystem": patch_checkpoint_writer,
    "torch.distributed.fsdp._fully_shard._fsdp_init": patch_default_mesh,
    "torch.nn.attention.flex_attention": patch_block_masks,
}
