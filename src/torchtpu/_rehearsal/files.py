"""Keeps a rehearsal's placeholders out of the user's files.

Nobody can tell which bytes on the host came from a placeholder. So writes go to a temporary file, which replaces
its target on closing only if no placeholder has been read by then. Text that is appended, or goes to a new file, is
taken for a log and left alone.
"""

import builtins
import contextlib
import importlib
import importlib.util
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torchtpu._torch_compat import patches


class _TemporaryFile(io.FileIO):
    def __init__(self, guard: "_Guard", path: str, mode: str) -> None:
        self._guard, self._path = guard, path
        if "x" in mode and os.path.exists(path):
            raise FileExistsError(path)
        number, self._temporary = tempfile.mkstemp(prefix=".rehearsal-", dir=os.path.dirname(path))
        if os.path.exists(path) and "w" not in mode:
            shutil.copyfile(path, self._temporary)
        super().__init__(number, "a+" if "a" in mode else "r+")

    def write(self, data: Any) -> int:
        if not self._guard.is_tainted():
            return super().write(data)
        size = memoryview(data).nbytes
        self.seek(size, os.SEEK_CUR)  # A checkpoint of placeholders is large, and of no use.
        return size

    def close(self) -> None:
        if self.closed or not hasattr(self, "_temporary"):
            return
        super().close()
        if self._guard.is_tainted():
            self._guard.remove(self._temporary)
            self._guard.not_written.append(self._path)
            return
        umask = os.umask(0o077)
        os.umask(umask)
        os.chmod(
            self._temporary, stat.S_IMODE(os.stat(self._path).st_mode) if os.path.exists(self._path) else 0o666 & ~umask
        )
        self._guard.replace(self._temporary, self._path)


class _Guard:
    def __init__(self, is_at_risk: Callable[[], bool], is_tainted: Callable[[], bool]) -> None:
        self._is_at_risk, self.is_tainted = is_at_risk, is_tainted
        self.not_written: list[str] = []
        self.plain_open, self.replace, self.remove = io.open, os.replace, os.remove
        # Downloads and compilers' caches hold no placeholders, and their writers read them back.
        caches = ("~/.cache", *(os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")))
        self._caches = tuple(os.path.realpath(os.path.expanduser(folder)) + os.sep for folder in caches if folder)

    def _guards(self, file: object) -> bool:
        if not self._is_at_risk() or not isinstance(file, str | bytes | os.PathLike):
            return False
        path = _real(file)
        is_cache = path.startswith(self._caches) and not path.endswith((".pt", ".pth", ".ckpt", ".safetensors"))
        return not is_cache and "torchinductor_" not in path and (os.path.isfile(path) or not os.path.exists(path))

    def open(self, file: Any, mode: str = "r", buffering: int = -1, *text_options: Any, **options: Any) -> Any:
        writes = bool(set(mode) & set("wax+")) and not options.get("opener") and self._guards(file)
        is_log = writes and "b" not in mode and ("a" in mode or not os.path.exists(file))
        if not writes or is_log or ("r" in mode and not os.path.exists(file)):
            return self.plain_open(file, mode, buffering, *text_options, **options)
        temporary = io.BufferedRandom(_TemporaryFile(self, _real(file), mode))
        chosen = {name: value for name, value in options.items() if name in ("encoding", "errors", "newline")}
        return temporary if "b" in mode else io.TextIOWrapper(temporary, *text_options[:3], **chosen)

    def moving(self, move: Callable[..., Any]) -> Callable[..., Any]:
        """Savers write a file under another name, and then move it over the last one or rotate the old ones."""

        def guarded(source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            if self.not_written and (_real(source) in self.not_written or self._guards(source)):
                return self.not_written.append(_real(target))
            return move(source, target, *args, **kwargs)

        return guarded

    def removing(self, remove: Callable[..., Any]) -> Callable[..., Any]:
        """Savers remove old checkpoints, in the belief that there is a new one."""

        def guarded(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_safe = (
                not self.is_tainted()
                or kwargs.get("dir_fd") is not None
                or not (os.path.isdir(path) or self._guards(path))
            )
            return remove(path, *args, **kwargs) if is_safe else None

        return guarded

    def zip_writer(self, writer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @contextlib.contextmanager
        def guarded(file: Any) -> Iterator[Any]:
            with contextlib.ExitStack() as stack:
                if self._is_at_risk() and isinstance(file, str | os.PathLike):
                    file = stack.enter_context(self.open(file, "wb"))
                yield stack.enter_context(writer(file))

        return guarded

    def serializer(self, serialize: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return (
                self.not_written.append(_real(filename))
                if self.is_tainted()
                else serialize(tensors, filename, *args, **kwargs)
            )

        return guarded

    def skips_sharded_save(self, storage_writer: Any) -> bool:
        if self.is_tainted():
            self.not_written.append(_real(getattr(storage_writer, "path", "")))
        return self.is_tainted()


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


@contextlib.contextmanager
def guarding(is_at_risk: Callable[[], bool], is_tainted: Callable[[], bool], has_ranks: bool) -> Iterator[list[str]]:
    """Files are left alone until the host may get made-up data, and are held back once it has."""
    guard = _Guard(is_at_risk, is_tainted)
    wrappers: list[tuple[Any, str, Callable[[Any], Any]]] = [
        *((module, "open", lambda _: guard.open) for module in (builtins, io)),
        *((module, name, guard.moving) for module, name in ((os, "replace"), (os, "rename"), (shutil, "move"))),
        *((module, name, guard.removing) for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree"))),
    ]
    if importlib.util.find_spec("safetensors"):
        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            wrappers.append((importlib.import_module(name), "serialize_file", guard.serializer))
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.patched_zip_writer(guard.zip_writer))
        if has_ranks:
            stack.enter_context(patches.patched_sharded_save(guard.skips_sharded_save))
        for module, name, wrap in wrappers:
            stack.enter_context(mock.patch.object(module, name, wrap(getattr(module, name))))
        yield guard.not_written
