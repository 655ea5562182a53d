"""Writes the plugin's own trace, if it makes one, beside each Chrome trace, where XProf looks for it."""

import os
import socket
from pathlib import Path

import torch.distributed as dist

from torchtpu import _C
from torchtpu._torch_compat import patches
from torchtpu._utils import protobuf

# Fields of XSpace, XPlane and XLine.
_PLANES, _HOSTNAMES = 1, 4
_LINES = 3
_START = 3

_CLOCK_TIMES = range(10**18, 2**63)  # Nanoseconds since 1970. Any other start counts from the trace's own already.


def install() -> None:
    patches.patch_chrome_trace(_write_plugin_trace)


def _start_of(line: protobuf.Field) -> int:
    """It comes before the line's events, of which there may be millions."""
    fields = () if isinstance(line, int) else protobuf.fields(line)
    number, value, _ = next((field for field in fields if field[0] >= _START), (0, 0, None))
    return value if number == _START and isinstance(value, int) else 0


def _from_zero(trace: bytes) -> bytes:
    """A plugin gives the clock's time, and leaves it to its caller to subtract the start. XProf counts picoseconds in
    64 bits, which that time would overflow."""
    planes = [value for number, value, _ in protobuf.fields(trace) if number == _PLANES and not isinstance(value, int)]
    starts = [_start_of(value) for plane in planes for number, value, _ in protobuf.fields(plane) if number == _LINES]
    zero = min((start for start in starts if start in _CLOCK_TIMES), default=0)

    def shift(line: memoryview) -> bytes:
        start = _start_of(line)  # Of two values for a field, the last counts.
        return bytes(line) + (protobuf.encode(_START, start - zero) if start in _CLOCK_TIMES else b"")

    return protobuf.rewrite(trace, _PLANES, lambda plane: protobuf.rewrite(plane, _LINES, shift))


def _write_plugin_trace(chrome_trace: str) -> None:
    if trace := _C.last_plugin_trace():
        path = Path(chrome_trace)
        folder = path.parent / "plugins" / "profile" / path.name.removesuffix(".gz").removesuffix(".json")
        folder.mkdir(parents=True, exist_ok=True)
        # XProf tells traces apart by their hosts, and ranks share those.
        host = socket.gethostname() + (f"_{dist.get_rank()}" if dist.is_available() and dist.is_initialized() else "")
        (folder / f"{host}.xplane.pb").write_bytes(protobuf.encode(_HOSTNAMES, os.fsencode(host)) + _from_zero(trace))
