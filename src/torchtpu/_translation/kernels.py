"""Refuses code that only a GPU can run, at the script's line, and names what to use in its place."""

import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from torchtpu._torch_compat import translation
from torchtpu._translation import callers, summary
from torchtpu._utils.imports import after_import

_KERNEL = "Write the kernel in plain PyTorch ops, which XLA fuses, or in Helion or Pallas (torch.tpu.pallas.jax_op)."
_ATTENTION = (
    "Call torch.nn.functional.scaled_dot_product_attention, with heads before positions. It picks a flash kernel."
)
_REPLACEMENTS = {
    **dict.fromkeys(("flash_attn", "flash_attn_3", "flash_attn_interface", "flashinfer", "xformers"), _ATTENTION),
    **dict.fromkeys(("triton", "cupy", "pycuda", "cutlass", "liger_kernel"), _KERNEL),
    "apex": "Use torch.autocast, torch.nn.LayerNorm or RMSNorm, and torch.optim with fused=True.",
    "transformer_engine": "Use the layers of torch.nn, under torch.autocast with bfloat16.",
    "bitsandbytes": "Keep weights in bfloat16, and use torch.optim.",
}
_IMPORT_MACHINERY = ("importlib", "importlib._bootstrap", "_frozen_importlib")
_MARK = "has no counterpart on a TPU"


def lacking(what: str, advice: str) -> str:
    line = callers.script_line()
    return f"{what} {_MARK}. {advice}" + (f"\n  at {line}" if line else "")


def advise(error: BaseException) -> None:
    """For the error that ends a run, since an extension for CUDA can have any name, and fails in its own words."""
    text = str(error)
    if _MARK not in text and re.search(r"cuda|cudnn|cublas|nvidia|nvcc|triton", text, re.I):
        error.add_note(f"If this comes from an extension for CUDA, that {_MARK}. {_KERNEL}")


class _Finder:
    """Makes the script's import fail, so that one with another way takes it. A library's imports are its own affair."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _REPLACEMENTS:
            return None
        importers = (x for x in callers.frames() if x.f_globals.get("__name__") not in _IMPORT_MACHINERY)
        if not (importer := next(importers, None)) or callers.owner_of(importer.f_code) != callers.SCRIPT:
            return None
        # Triton comes with PyTorch, and many scripts import it for kernels that they seldom launch.
        found = PathFinder.find_spec(name)
        if found and (name == "triton" or (found.origin and callers.owner_of_file(found.origin) == callers.SCRIPT)):
            return None
        summary.note(f"import {name}", "an ImportError")
        raise ModuleNotFoundError(lacking(name, _REPLACEMENTS[name]), name=name)


def _refuse_triton(module: Any) -> None:
    def launch(kernel: Any, grid: Any) -> NoReturn:
        raise NotImplementedError(lacking("A Triton kernel", _KERNEL))

    module.KernelInterface.__getitem__ = launch


def _check_extension(arguments: dict[str, Any]) -> None:
    if arguments["with_cuda"] or any(str(source).endswith((".cu", ".cuh")) for source in arguments["sources"]):
        raise NotImplementedError(lacking(f"The CUDA extension {arguments['name']!r}", _KERNEL))


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    after_import("triton.runtime.jit", _refuse_triton)
    after_import("torch.utils.cpp_extension", lambda x: translation.patch_extension_builds(x, _check_extension))
