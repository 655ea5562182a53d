"""Has torch.save write a draft, which takes the place of the file only when it is complete."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtpu import _C, _torch_compat


def install() -> None:
    _torch_compat.patch_save(_writing)


@contextlib.contextmanager
def _writing(open_target: Callable[[Any], Any], target: Any) -> Iterator[Any]:
    with _draft_for(target) as draft:
        with open_target(draft) as writer:
            yield writer
        # No tensor depends on an assertion, which is there to keep a bad step out of just such a file.
        _C.raise_failed_assertions()


@contextlib.contextmanager
def _draft_for(target: Any) -> Iterator[Any]:
    if _C.is_rehearsing() or not _is_replaceable(target):  # A rehearsal has drafts of its own.
        yield target
        return
    path = Path(os.path.realpath(target))
    is_beside = os.access(path.parent, os.W_OK)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent if is_beside else None) as folder:
        draft = Path(folder, os.path.basename(target))  # An archive holds its file's name.
        yield str(draft)
        if not (is_beside and _rename(draft, path)):
            shutil.copyfile(draft, path)


def _is_replaceable(target: Any) -> bool:
    """A stream, a pipe or a device is not, and what cannot be written gets PyTorch's own error."""
    if not isinstance(target, str | os.PathLike) or not isinstance(os.fspath(target), str):
        return False
    path = os.path.realpath(target)
    if not os.path.basename(target) or os.path.abspath(target).startswith(("/dev/fd/", "/dev/std", "/proc/")):
        return False
    if os.path.exists(path):
        return os.path.isfile(path) and os.access(path, os.W_OK)
    return os.path.isdir(os.path.dirname(path)) and os.access(os.path.dirname(path), os.W_OK)


def _rename(draft: Path, path: Path) -> bool:
    """Gives false if that would cost the file its owner or its other names, or if it is a mount point."""
    try:
        if path.exists():
            old, new = path.stat(), draft.stat()
            if old.st_nlink > 1 or (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                return False
            if old.st_mode != new.st_mode:
                shutil.copymode(path, draft)
        draft.replace(path)
    except OSError:
        return False
    return True
