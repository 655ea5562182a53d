"""Writes the plugin's own trace, if it makes one, beside each Chrome trace, where XProf looks for it."""

import socket
from pathlib import Path

from torchtpu import _C, _torch_compat


def install() -> None:
    _torch_compat.patch_chrome_trace(_write_plugin_trace)


def _write_plugin_trace(chrome_trace: str) -> None:
    if trace := _C.last_plugin_trace():
        path = Path(chrome_trace)
        folder = path.parent / "plugins" / "profile" / path.name.removesuffix(".gz").removesuffix(".json")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{socket.gethostname()}.xplane.pb").write_bytes(trace)
