"""Tells whose code is asking: the script's, an installed library's or PyTorch's."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from torchtpu._locations import user_code

SCRIPT, LIBRARY, TORCH = "script", "library", "torch"

# Installed packages that count as the script's own code.
_packages: set[str] = set()


def adopt(names: Iterable[str]) -> None:
    _packages.update(names)
    owner_of_file.cache_clear()


@functools.cache
def owner_of_file(path: str) -> str:
    if path.startswith(user_code.INTERNALS):
        return TORCH
    folders = [folder for folder in user_code.libraries() if path.startswith(folder)]
    if not folders:
        return SCRIPT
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
