"""Tells whose code is asking: the script's, an installed library's or PyTorch's."""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from torchtpu._locations import user_code

SCRIPT, LIBRARY, TORCH = "script", "library", "torch"

# Libraries that know the device. They are not the script even in an editable install, or as the module that is run.
KNOW_THE_DEVICE = {"accelerate", "diffusers", "lightning", "peft", "pytorch_lightning", "transformers", "vllm"}

# Installed packages that count as the script's own code.
_packages: set[str] = set()
_known_folders: tuple[str, ...] = ()


def adopt(names: Iterable[str]) -> None:
    global _known_folders
    _packages.update(names)
    specs = filter(None, map(importlib.util.find_spec, KNOW_THE_DEVICE - _packages))
    _known_folders = tuple(
        folder + os.sep for spec in specs if spec.origin for folder in spec.submodule_search_locations or ()
    )
    owner_of_file.cache_clear()


@functools.cache
def owner_of_file(path: str) -> str:
    if path.startswith(user_code.INTERNALS):
        return TORCH
    folders = [folder for folder in user_code.libraries() if path.startswith(folder)]
    if not folders:
        return LIBRARY if path.startswith(_known_folders) else SCRIPT
    top = path.removeprefix(max(folders, key=len)).split(os.sep)[0]
    return SCRIPT if top.removesuffix(".py") in _packages else LIBRARY


def owner_of(code: CodeType) -> str:
    return owner_of_file(code.co_filename)


def frames() -> Iterator[FrameType]:
    """This thread's that are neither PyTorch's nor ours, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if owner_of(frame.f_code) != TORCH:
            yield frame
        frame = frame.f_back


def is_script_calling() -> bool:
    """Whether the script has called PyTorch, and neither a library nor an import."""
    frame = next(frames(), None)
    return frame is not None and owner_of(frame.f_code) == SCRIPT


def script_line() -> str:
    """Such as "train.py:41", or "" where none of the script's code is running."""
    frame = next((frame for frame in frames() if owner_of(frame.f_code) == SCRIPT), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
