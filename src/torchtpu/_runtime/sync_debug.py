"""Warns of, or forbids, the ops that make the host wait for the device."""

from torchtpu import _C

_MODES = {"default": 0, "warn": 1, "error": 2}


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Has each op that waits for the device pass (0 or "default"), warn (1 or "warn") or raise (2 or "error")."""
    mode = _MODES.get(debug_mode) if isinstance(debug_mode, str) else debug_mode
    if not isinstance(mode, int) or mode not in _MODES.values():
        raise RuntimeError(
            f"set_sync_debug_mode(): expected a debug_mode of 0, 1, 2, 'default', 'warn' or 'error', got {debug_mode!r}"
        )
    _C.set_sync_debug_mode(mode)


def get_sync_debug_mode() -> int:
    return _C.sync_debug_mode()
