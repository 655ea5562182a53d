"""Reads our environment variables, refusing values that they do not take, and sets those of plugins."""

import contextlib
import os
from collections.abc import Iterator

_FLAGS = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}

# Private. A process that translates CUDA sets it for its children.
TRANSLATION = "_TORCHTPU_TRANSLATION"


def choice(name: str, options: tuple[str, ...], default: str) -> str:
    value = os.environ.get(name, "").strip().lower() or default
    if value not in options:
        raise ValueError(f"expected {name} to be one of {', '.join(options)}, got {os.environ[name]!r}")
    return value


def flag(name: str, default: bool) -> bool:
    return _FLAGS[choice(name, tuple(_FLAGS), str(int(default)))]


def count(name: str, default: int, most: int, least: int = 1) -> int:
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or not least <= int(value) <= most:
        raise ValueError(f"expected {name} to be a number from {least} to {most}, got {value!r}")
    return int(value)


def unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if name not in os.environ}


@contextlib.contextmanager
def setting(variables: dict[str, str]) -> Iterator[None]:
    """Sets them for the block alone, so that no process that is started later takes them for the user's."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
