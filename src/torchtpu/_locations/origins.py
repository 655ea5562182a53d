"""Where an op came from, encoded in the name of a StableHLO location, which survives compilation."""

from dataclasses import dataclass
from functools import cache
from urllib.parse import quote, unquote


@dataclass(frozen=True)
class Origin:
    line: str = ""  # "train.py:41"
    module: str = ""  # "blocks.3.attention"
    is_backward: bool = False

    def encode(self) -> str:
        """XLA treats several characters in a name as separators, so users' names are percent-encoded."""
        parts = (quote(part, safe="/: <>", errors="replace") for part in (self.line, self.module))
        return "|".join((*parts, "backward" if self.is_backward else "forward"))


@cache
def decode(name: str) -> tuple[str, Origin]:
    """The op and the origin of a location's name. The compiler joins the names of ops that it has merged."""
    parts = name.split(";")[0].split("|")
    if len(parts) < 4:
        return "", Origin()
    return parts[0], Origin(unquote(parts[1]), unquote(parts[2]), parts[3].startswith("backward"))
