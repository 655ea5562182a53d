"""Decides whether to take PyTorch's one slot for an outside accelerator, and takes it."""

import os
import sys
from typing import Any

import torch

from torchtpu import _platform

_installed = False


def on_import() -> None:
    """An import by the user always installs the device. One by PyTorch's autoload leaves that to `autoload`."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_import_device_backends":
        frame = frame.f_back
    if frame is None:
        install()


def autoload() -> None:
    """The entry point that `import torch` calls. It leaves a machine with a GPU and no TPU as it was."""
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        return
    if os.environ.get("TORCH_TPU_PLATFORM") or _platform.count_chips() or not _has_gpu():
        install()


def _has_gpu() -> bool:
    # Counting goes through NVML, which unlike is_available() does not spoil a later fork.
    return torch.cuda.device_count() > 0 or (torch.xpu._is_compiled() and torch.xpu.device_count() > 0)


def install() -> None:
    """Makes "tpu" a device. The plugin is not loaded until the device is used."""
    global _installed
    if _installed:
        return
    _installed = True
    torch.utils.rename_privateuse1_backend("tpu")

    from torchtpu import _startup, integrations, tpu

    _startup.prepare()
    torch._register_device_module("tpu", tpu)
    sys.modules.update({"torch.tpu.ops": tpu.ops, "torch.tpu.pallas": tpu.pallas})
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    integrations.install()
