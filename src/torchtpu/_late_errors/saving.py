"""Makes torch.save atomic: it writes a temporary file, which replaces the target only when it is complete."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtpu import _C
from torchtpu._torch_compat import patches


def install() -> None:
    patches.patch_save(_writing)


@contextlib.contextmanager
def _writing(open_target: Callable[[Any], Any], target: Any) -> Iterator[Any]:
    with _temporary_for(target) as temporary:
        with open_target(temporary) as writer:
            yield writer
        # A failed assertion invalidates no tensor, but should still keep its step out of a checkpoint.
        _C.raise_failed_assertions()


@contextlib.contextmanager
def _temporary_for(target: Any) -> Iterator[Any]:
    if _C.is_rehearsing() or not _is_replaceable(target):  # A rehearsal guards files in its own way.
        yield target
        return
    path = Path(os.path.realpath(target))
    is_beside = os.access(path.parent, os.W_OK)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent if is_beside else None) as folder:
        temporary = Path(folder, os.path.basename(target))  # An archive holds its file's name.
        yield str(temporary)
        if not (is_beside and _rename(temporary, path)):
            shutil.copyfile(temporary, path)


def _is_replaceable(target: Any) -> bool:
    """False for a stream, a pipe or a device, and for a path that cannot be written, which gets PyTorch's error."""
    if not isinstance(target, str | os.PathLike) or not isinstance(os.fspath(target), str):
        return False
    path = os.path.realpath(target)
    if not os.path.basename(target) or os.path.abspath(target).startswith(("/dev/fd/", "/dev/std", "/proc/")):
        return False
    if os.path.exists(path):
        return os.path.isfile(path) and os.access(path, os.W_OK)
    return os.path.isdir(os.path.dirname(path)) and os.access(os.path.dirname(path), os.W_OK)


def _rename(temporary: Path, path: Path) -> bool:
    """Gives false if that would cost the file its owner or its other names, or if it is a mount point."""
    try:
        if path.exists():
            old, new = path.stat(), temporary.stat()
            if old.st_nlink > 1 or (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                return False
            if old.st_mode != new.st_mode:
                shutil.copymode(path, temporary)
        temporary.replace(path)
    except OSError:
        return False
    return True
