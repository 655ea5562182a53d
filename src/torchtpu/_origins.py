"""Where an op came from, as the words that a program's locations carry through the compiler."""

import sys
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote, unquote

import torch


@dataclass(frozen=True)
class Origin:
    line: str = ""  # "train.py:41"
    module: str = ""  # "blocks.3.attention"
    is_backward: bool = False

    def encode(self) -> str:
        """XLA gives meanings to several signs in a name, so users' names are percent-encoded."""
        parts = (quote(part, safe="/: <>", errors="replace") for part in (self.line, self.module))
        return "|".join((*parts, "backward" if self.is_backward else "forward"))


@cache
def decode(name: str) -> tuple[str, Origin]:
    """The op and the origin of a location's name. The compiler joins the names of ops that it has merged."""
    parts = name.split(";")[0].split("|")
    if len(parts) < 4:
        return "", Origin()
    return parts[0], Origin(unquote(parts[1]), unquote(parts[2]), parts[3].startswith("backward"))


def running_modules() -> list[dict[str, object]]:
    """The local variables of each call of a module on this thread's stack, innermost first.

    No other frame is asked for its variables: Python would keep a copy of them, which keeps tensors alive.
    """
    code, calls = torch.nn.Module._call_impl.__code__, []
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code is code:
            calls.append(frame.f_locals)
        frame = frame.f_back
    return calls
