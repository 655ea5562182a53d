"""Finding, choosing and describing devices."""

import enum
import math
from dataclasses import dataclass

import torch

from torchtpu import _C
from torchtpu._runtime import startup
from torchtpu._targets import aot, chips, hardware, platforms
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


class TpuVersion(enum.Enum):
    V4 = "TPU v4"
    V5E = "TPU v5e"
    V5P = "TPU v5p"
    V6E = "TPU v6e"
    V7 = "TPU v7"
    V8I = "TPU v8i"
    V8T = "TPU v8t"
    UNKNOWN = "unknown"  # A chip that is new to us, or another platform.


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str
    total_memory: int
    # What is published for a TPU of this kind, or for the one that is being rehearsed. None on other platforms.
    generation: str | None = None
    matrix_unit_width: int | None = None
    peak_bf16_flops: float | None = None
    memory_bandwidth: float | None = None

    # The rest is what scripts for Google's torch_tpu read. It is derived, so pickles hold only the fields above.

    @property
    def _chip(self) -> str:
        return self.generation or hardware.NEWER_KINDS.get(self.name, "")

    @property
    def _sheet(self) -> hardware.Datasheet | None:
        return hardware.DATASHEETS.get(self._chip)

    @property
    def version(self) -> TpuVersion:
        return TpuVersion[self._chip.upper() or "UNKNOWN"]

    @property
    def devices_per_chip(self) -> int:
        kind = chips.kind_named(self._chip)
        return kind.devices_per_chip if kind else 1

    @property
    def hbm_bytes_per_chip(self) -> int:
        """The nominal size, of which programs get a little less. Without a known chip it is `total_memory`."""
        return self._sheet.hbm_bytes if self._sheet else self.total_memory

    @property
    def hbm_bytes_per_device(self) -> int:
        return self.hbm_bytes_per_chip // self.devices_per_chip

    @property
    def bf16_flops_per_chip(self) -> float:
        """NaN without a known chip, so that a utilization can be computed, and claims nothing."""
        return self._sheet.bf16_flops if self._sheet else math.nan

    @property
    def bf16_flops_per_device(self) -> float:
        return self.bf16_flops_per_chip // self.devices_per_chip

    @property
    def sparse_cores_per_device(self) -> int:
        return self._sheet.sparse_cores_per_device if self._sheet else 0

    @property
    def sparse_core_simd_width(self) -> int | None:
        return self._sheet.sparse_core_lanes if self._sheet else None

    @property
    def multi_processor_count(self) -> int:
        """A device runs one program at a time."""
        return 1

    def topology(self, world_size: int | None = None) -> tuple[int, ...]:
        """The grid of chips that so many devices fill, by default this host's, and then a chip's devices if several.

        Devices that are no known chips count as one row.
        """
        count = _devices_of_host() if world_size is None else world_size
        kind, per_chip = chips.kind_named(self._chip), self.devices_per_chip
        grid = kind.grid(count // per_chip) if kind else (count, 1, 1)
        if not grid or count < 1 or count % per_chip:
            raise RuntimeError(f"topology(): expected a number of devices that fill a box of chips, got {count}")
        return grid + (per_chip,) * (per_chip > 1)


def _devices_of_host() -> int:
    if aot.rehearsed:
        return aot.rehearsed.devices_per_host
    layout = platforms.current().layout
    return len(layout.host.granted or layout.host.devices) if layout else device_count()


@causes_graph_break
def get_device_properties(device: Device = None) -> DeviceProperties:
    index = index_of(device)
    init()
    kind = _C.device_kind(index)
    chip = aot.rehearsed.generation if aot.rehearsed else hardware.generation_of(kind)
    published = (chip.name, chip.matrix_unit, chip.bf16_flops, chip.hbm_bytes_per_second) if chip else ()
    return DeviceProperties(kind, _C.platform_name(), _C.capacity(index), *published)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name
