"""Says what was found and chosen on this machine, and can test it."""

import argparse
import importlib.metadata
import os

import torch

from torchtpu import tpu
from torchtpu._cache import disk
from torchtpu._commands import self_test
from torchtpu._targets import platforms
from torchtpu._utils.formatting import size


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="run a self-test of under a minute")


def run(options: argparse.Namespace) -> int:
    def show(name: str, value: object) -> None:
        print(f"{name:14}{value}", flush=True)

    for package in ("torchtpu", "torch", "libtpu", "xla-cpu-pjrt"):
        show(package, _version(package))
    show("TPU chips", platforms.count_chips() or "none found")
    for name in sorted(name for name in os.environ if name.startswith("TORCH_TPU_")):
        show("Variable", f"{name}={os.environ[name]}")
    show("Plugin", platforms.choose().plugin or "none")
    show("Cache", disk.folder() or "off")
    for index in range(tpu.device_count()):
        device = tpu.get_device_properties(index)
        show(f"tpu:{index}", f"{device.name} on the platform {device.platform}, {size(device.total_memory)}")
    show("Mode", tpu.eager_mode.name)
    show("Precision", torch.get_float32_matmul_precision())
    return self_test.run() if options.check else 0
