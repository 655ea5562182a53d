"""Keeps what has been translated, in a file that a run's workers share with its first process."""

import atexit
import contextlib
import json
import os
import sys
import tempfile
import textwrap
from pathlib import Path

from torchtpu._translation import callers
from torchtpu._utils import formatting

_WIDTH = 100

_file = ""
_noted: set[tuple[str, str]] = set()


def begin(inherited: str | None) -> str:
    """Gives the file. A process that has inherited none makes it, and prints the summary at its exit."""
    global _file
    if inherited:
        _file = inherited
    else:
        descriptor, _file = tempfile.mkstemp(prefix="torchtpu-translated-")
        os.close(descriptor)
        atexit.register(_end, os.getpid())
    return _file


def note(what: str, became: str = "") -> None:
    """Notes the first time that `what` became something, with the script's line. A name of a module needs no words."""
    if (what, became) in _noted:
        return
    _noted.add((what, became))
    with contextlib.suppress(OSError):  # A worker may outlive the first process, or be on another host.
        descriptor = os.open(_file, os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "w") as file:
            file.write(json.dumps([what, became, callers.script_line()]) + "\n")


class Summary:
    """What has been translated so far. `str` gives it as text, and a notebook shows that."""

    def __repr__(self) -> str:
        lines: dict[tuple[str, str], str] = {}
        for what, became, line in map(json.loads, Path(_file).read_text().splitlines()):
            lines.setdefault((what, became), line.removeprefix(os.getcwd() + os.sep))
        if not lines:
            return "torchtpu: nothing has asked for CUDA, so nothing was translated"
        parts = ['torchtpu: translated for "tpu", with the first line of each:']
        if rows := [["  " + what, became, line] for (what, became), line in lines.items() if became]:
            parts.append(formatting.align(rows))
        if names := [what for what, became in lines if not became]:
            parts.append(textwrap.fill(", ".join(names), _WIDTH, initial_indent="  also ", subsequent_indent="    "))
        return "\n".join(parts)


def _end(first_process: int) -> None:
    if os.getpid() != first_process:
        return
    with contextlib.suppress(OSError, ValueError):  # The script may have closed its streams, or emptied the folder.
        text = repr(Summary())
        os.unlink(_file)
        if os.environ.get("RANK", "0") == "0":  # Under torchrun, each rank is a first process.
            sys.stdout.flush()
            print(text, file=sys.stderr)
