"""Finding, choosing and describing devices."""

from dataclasses import dataclass

import torch

from torchtpu import _C
from torchtpu._runtime import startup
from torchtpu._targets import hardware
from torchtpu._torch_compat import assume_constant_result, causes_graph_break

Device = torch.device | str | int | None


@causes_graph_break
def index_of(device: Device) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "tpu":
            raise ValueError(f"expected a tpu device, got {device}")
        device = device.index
    if device is None:
        return _C.current_device()
    if not 0 <= device < _C.device_count():
        raise RuntimeError(f"expected a tpu device index in [0, {_C.device_count()}), got {device}")
    return device


@assume_constant_result
def is_available() -> bool:
    """Whether there is a device. Without chips, XLA's CPU plugin provides one."""
    return _C.device_count() > 0


@causes_graph_break
def is_initialized() -> bool:
    return startup.has_started() and not _C.in_forked_child()


@causes_graph_break
def init() -> None:
    """Loads the plugin now, and not at the first use of the device."""
    startup.start()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_tf32_supported() -> bool:
    """A TPU has no such format. `precision` chooses how float32 is multiplied."""
    return False


@assume_constant_result
def device_count() -> int:
    return _C.device_count()


@causes_graph_break
def current_device() -> int:
    return _C.current_device()


@causes_graph_break
def set_device(device: Device) -> None:
    """Makes `device` this thread's current one. A negative index changes nothing."""
    if not isinstance(device, int) or device >= 0:
        torch.accelerator.set_device_index(index_of(device))


@causes_graph_break
def synchronize(device: Device = None) -> None:
    """Runs all that is pending on `device`, waits for it, and raises any error that it met."""
    torch.accelerator.synchronize(index_of(device))


class device(torch.accelerator.device_index):
    """A context in which `device` is the current one. None or a negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        unchanged = device is None or (isinstance(device, int) and device < 0)
        super().__init__(None if unchanged else index_of(device))


class device_of(device):
    """A context in which the device of `obj` is the current one, if it is a tpu device."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else None)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str
    total_memory: int
    # What is published for a TPU of this kind. None on other platforms.
    generation: str | None = None
    matrix_unit_width: int | None = None
    peak_bf16_flops: float | None = None
    memory_bandwidth: float | None = None


@causes_graph_break
def get_device_properties(device: Device = None) -> DeviceProperties:
    index = index_of(device)
    init()
    kind = _C.device_kind(index)
    chip = hardware.generation_of(kind)
    published = (chip.name, chip.matrix_unit, chip.bf16_flops, chip.hbm_bytes_per_second) if chip else ()
    return DeviceProperties(kind, _C.platform_name(), _C.capacity(index), *published)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name
