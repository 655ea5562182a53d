"""Writes the plugin's own trace, if it makes one, beside each Chrome trace, where XProf looks for it."""

import functools
import socket
from pathlib import Path
from typing import Any

from torch.profiler.profiler import _KinetoProfile

from torchtpu import _C


def install() -> None:
    export = _KinetoProfile.export_chrome_trace

    @functools.wraps(export)
    def export_both(self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        result = export(self, path, *args, **kwargs)
        if trace := _C.last_plugin_trace():
            folder = (
                Path(path).parent / "plugins" / "profile" / Path(path).name.removesuffix(".gz").removesuffix(".json")
            )
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{socket.gethostname()}.xplane.pb").write_bytes(trace)
        return result

    _KinetoProfile.export_chrome_trace = export_both  # type: ignore[method-assign]
