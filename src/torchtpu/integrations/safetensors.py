"""safetensors refuses the name "tpu", but takes an index of PyTorch's accelerator. This can go when it takes both."""

from typing import Any

import torch

VERSIONS = ("0.8",)


def apply(module: Any) -> None:
    theirs = module.safe_open

    class safe_open:
        __doc__ = theirs.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if str(device).partition(":")[0] == "tpu":
                index = torch.device(device).index
                device = torch.accelerator.current_device_index() if index is None else index
            return theirs(filename, framework, device, **options)

    module.safe_open = safe_open
