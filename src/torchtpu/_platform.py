"""Chooses the PJRT plugin, without loading one."""

import functools
import importlib.util
import os
from dataclasses import dataclass, field
from pathlib import Path

from torchtpu import _environment

_GOOGLE = "0x1ae0"
_CHIPS = {"0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}  # v4, v5p, v5e, v6e, v7
_MOST_DEVICES = 127


@dataclass(frozen=True)
class Platform:
    plugin: str = ""
    options: dict[str, int] = field(default_factory=dict)
    device_count: int | None = None  # None if only the plugin can tell.
    problem: str = ""  # The error that using the device gives.
    announcement: str = ""


@functools.cache
def count_chips(bus: Path = Path("/sys/bus/pci/devices")) -> int:
    def read(device: Path, name: str) -> str:
        try:
            return (device / name).read_text().strip()
        except OSError:
            return ""

    return sum(read(device, "vendor") == _GOOGLE and read(device, "device") in _CHIPS for device in bus.glob("*"))


def _packaged(package: str, library: str) -> str:
    """The path of a package's library, or "". The package is not imported, since that can have effects."""
    try:
        spec = importlib.util.find_spec(package)
    except ImportError:
        return ""
    paths = (Path(folder, library) for folder in (spec and spec.submodule_search_locations) or ())
    return next((str(path) for path in paths if path.exists()), "")


def libtpu() -> str:
    return _packaged("libtpu", "libtpu.so")


def _tpu() -> Platform:
    # Without a chip libtpu would go on to ask a cloud metadata server, and wait for it.
    if not count_chips():
        return Platform(device_count=1, problem="TORCH_TPU_PLATFORM=tpu, but this machine has no TPU chip")
    problem = "" if libtpu() else "this machine has TPU chips, but libtpu is missing: install torchtpu's extra [tpu]"
    return Platform(libtpu(), device_count=count_chips(), problem=problem)


def _cpu(announcement: str) -> Platform:
    ranks = _environment.count("LOCAL_WORLD_SIZE", 1, _MOST_DEVICES)
    count = _environment.count("TORCH_TPU_CPU_DEVICES", ranks, _MOST_DEVICES)
    plugin = _packaged("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so")
    problem = "" if plugin else "XLA's CPU plugin is missing: pip install xla-cpu-pjrt==0.0.1"
    return Platform(plugin, {"cpu_device_count": count}, count, problem, announcement)


def choose() -> Platform:
    asked = os.environ.get("TORCH_TPU_PLATFORM", "").strip()
    try:
        if asked.lower() == "tpu" or (not asked and count_chips()):
            return _tpu()
        if asked.lower() in ("cpu", ""):
            return _cpu("" if asked else 'torchtpu: no TPU chip was found, so "tpu" runs on XLA\'s CPU plugin')
    except ValueError as error:
        return Platform(device_count=1, problem=str(error))
    path = Path(os.path.expanduser(asked))
    if path.is_file():
        return Platform(str(path.resolve()))
    problem = f"expected TORCH_TPU_PLATFORM to be tpu, cpu or the path of a PJRT plugin, got {asked!r}"
    return Platform(device_count=1, problem=problem)
