"""Hands what the engine has done to whoever asks: reports, guards and the logger "torchtpu"."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from torchtpu import _C
from torchtpu._torch_compat import hidden_from_dynamo

Listener = Callable[[_C.Notice], None]

_log = logging.getLogger("torchtpu")
_listeners: list[Listener] = []
_LEVELS = {"compile": logging.INFO, "fallback": logging.INFO, "cut": logging.DEBUG, "read": logging.DEBUG}


def _is_logged(level: int) -> bool:
    """Only a level set on our logger counts, or a script that logs at INFO would get a line for every compile."""
    return logging.NOTSET < _log.level <= level


def _publish(notice: _C.Notice) -> None:
    if _is_logged(level := _LEVELS[notice.kind]):
        took = f" ({notice.seconds():.2f} s)" if notice.kind == "compile" else ""
        _log.log(level, "%s at %s%s: %s", notice.kind, notice.line, took, notice.text)
    for listener in list(_listeners):
        listener(notice)


def _update() -> None:
    _C.set_explaining(bool(_listeners) or _is_logged(logging.INFO))


def install() -> None:
    def set_level(level: int | str) -> None:
        logging.Logger.setLevel(_log, level)
        _update()

    _log.setLevel = set_level  # type: ignore[method-assign]
    _C.set_listener(hidden_from_dynamo(_publish))
    _update()


@contextlib.contextmanager
def subscribed(listener: Listener) -> Iterator[None]:
    """Calls `listener` for the block's notices. Its flushes launch only finished steps, so they change no segment."""
    _C.flush_if_due()
    _listeners.append(listener)
    _update()
    try:
        yield
        _C.flush_if_due()
    finally:
        _listeners.remove(listener)
        _update()
