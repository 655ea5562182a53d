"""Finds this host's TPUs in /sys and /dev, without opening one."""

import contextlib
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

from torchtpu._targets import hardware

ROOT = Path("/")

_GOOGLE = "0x1ae0"
_ACCELERATOR_CLASS = "0x12"
_DISK_AND_NETWORK_CLASSES = ("0x01", "0x02")  # Google's NVMe disks and gVNIC cards have the same vendor.

Grid = tuple[int, ...]


@dataclass(frozen=True)
class Kind:
    """What starting on a chip needs to know of it. `hardware.Generation` has the published figures."""

    name: str
    axes: int = 0  # Of the grid that its chips form, or 0 if that is not known.
    devices_per_chip: int = 1  # Each is a function on the bus, and has a number in TPU_VISIBLE_CHIPS.
    odd_grids: dict[int, Grid] = field(default_factory=dict)

    def grid(self, chips: int) -> Grid | None:
        """The box that so many neighbouring chips fill, in three dimensions. None if they fill none."""
        if not self.axes or chips < 1:
            return None
        # The first two chips of a host are neighbours along its second axis.
        box = ({2: (1, 2, 1)} | self.odd_grids).get(chips) or (*hardware.smallest_grid(self.axes, chips), 1)[:3]
        return box if box[0] * box[1] * box[2] == chips else None


def kind_of(generation: hardware.Generation) -> Kind:
    return Kind(generation.name, generation.axes, generation.devices_per_chip)


_KINDS = {
    "0x0027": Kind("v2 or v3"),
    **{generation.pci_device: kind_of(generation) for generation in hardware.GENERATIONS},
    "0x007c": Kind("v8t", 3),
    "0x0083": Kind("v8i", 3, 2, {2: (2, 1, 1), 4: (4, 1, 1)}),
}


def kind_named(name: str | None) -> Kind | None:
    return next((kind for kind in _KINDS.values() if kind.name == name), None)


@dataclass(frozen=True)
class Device:
    position: int  # Among all of the host's, whatever a container grants.
    file: Path | None  # What libtpu opens.


@dataclass(frozen=True)
class Host:
    kind: Kind
    devices: tuple[Device, ...]

    @property
    def granted(self) -> tuple[Device, ...]:
        """Those that this process may open. A container sees the whole bus, but only its own files in /dev."""
        return tuple(x for x in self.devices if x.file and os.access(x.file, os.R_OK | os.W_OK))

    def why_none_is_granted(self) -> str:
        start = f"this machine has TPU chips ({self.kind.name}), but none can be opened: "
        if files := [str(x.file) for x in self.devices if x.file and x.file.exists()]:
            return start + f"this user may not read and write {', '.join(files)}"
        return start + (
            "they have no files in /dev/vfio or /dev/accel*. Give a container those files (in Kubernetes, ask for "
            "google.com/tpu); outside one, the driver is missing"
        )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _link(path: Path) -> str:
    """The name of what a link points to, or ""."""
    try:
        return path.readlink().name
    except OSError:
        return ""


def _may_be_a_tpu(function: Path) -> bool:
    """For a device of Google's whose id is new to us."""
    if (pci_class := _read(function / "class")).startswith(_DISK_AND_NETWORK_CLASSES):
        return False
    has_a_tpus_driver = _link(function / "driver") == "vfio-pci" or (function / "accel").exists()
    return has_a_tpus_driver or pci_class.startswith(_ACCELERATOR_CLASS)


def _computes(function: Path, kind: Kind) -> bool:
    """On bare metal a chip also shows its physical function, and a last virtual one that manages its links."""
    if _link(function / "physfn"):
        return function.name in (_link(function / f"physfn/virtfn{i}") for i in range(kind.devices_per_chip))
    return not _link(function / "virtfn0")


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    numbers = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}*")}
    return dict(sorted((int(number), path) for number, path in numbers.items() if number.isdecimal()))


@functools.cache
def _scan(root: Path) -> Host | None:
    bus = sorted((root / "sys/bus/pci/devices").glob("*"))
    ids = {function: _read(function / "device") for function in bus if _read(function / "vendor") == _GOOGLE}
    if known := [function for function in ids if ids[function] in _KINDS]:
        kind = _KINDS[ids[known[0]]]
        functions = [function for function in known if _computes(function, kind)] or known
    elif functions := [function for function in ids if _may_be_a_tpu(function)]:
        kind = Kind(f"of the unknown PCI id {ids[functions[0]]}")
    else:
        return None

    groups = [_link(function / "iommu_group") for function in functions]
    # Up to v4 the driver is not VFIO. A sandbox may hide which group a function is in.
    files = _numbered(root / "dev", "accel")
    if not files and any(groups):
        files = {position: root / "dev/vfio" / group for position, group in enumerate(groups) if group}
    files = files or dict(enumerate(_numbered(root / "dev/vfio", "").values()))
    return Host(kind, tuple(Device(position, files.get(position)) for position in range(len(functions))))


def find() -> Host | None:
    return _scan(ROOT)


def holders(devices: tuple[Device, ...]) -> list[str]:
    """Who has those devices open, as far as this user can see. A command line may hold secrets, so it is left out."""
    wanted, found = {str(device.file) for device in devices}, []
    for pid, process in _numbered(ROOT / "proc", "").items():
        held = set()
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    held.add(os.readlink(descriptor))
        if pid != os.getpid() and held & wanted:
            found.append(f"process {pid} ({_read(process / 'comm')}) holds {', '.join(sorted(held & wanted))}")
    return found
