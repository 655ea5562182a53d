"""Runs code that was written for CUDA on the device.

There is one rule. What anyone requests of CUDA is done on the device. But only the script is told that the device is
CUDA: PyTorch and the libraries hear the truth, or they would take paths that need a GPU.
"""

import json
import os
from collections.abc import Iterable
from typing import Any

from torchtpu import _C
from torchtpu._torch_compat import translation
from torchtpu._translation import arguments, callers, kernels, libraries, names, summary, tensors
from torchtpu._utils import environment

_is_on = False


def pass_on(packages: Iterable[str], **more: str) -> dict[str, Any]:
    """Has each process that this one starts translate CUDA from its `import torch` on. Gives what they are told."""
    told = json.loads(os.environ.get(environment.TRANSLATION) or "{}") | more
    told["packages"] = sorted({*told.get("packages", ()), *packages})
    os.environ[environment.TRANSLATION] = json.dumps(told)
    os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)  # Or a worker would find no CUDA, and pick the CPU.
    return told


def translate_cuda(packages: Iterable[str] = ()) -> summary.Summary:
    """Makes CUDA mean the tpu device, for the rest of this process and in those that it starts.

    The installed `packages` count as the script's own code. The result shows what has been translated so far.
    """
    global _is_on
    told = pass_on([packages] if isinstance(packages, str) else packages)
    callers.adopt(told["packages"])
    if not _is_on:
        _is_on = True
        pass_on((), summary=summary.begin(told.get("summary")))
        for part in (tensors, arguments, names, kernels, libraries):
            part.install()
        translation.forget_compiled_code()
        _C.set_convolutions_follow_cudnn(True)
    return summary.Summary()
