"""Reads our environment variables, and refuses values that they do not take."""

import os

_FLAGS = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


def choice(name: str, options: tuple[str, ...], default: str) -> str:
    value = os.environ.get(name, "").strip().lower() or default
    if value not in options:
        raise ValueError(f"expected {name} to be one of {', '.join(options)}, got {os.environ[name]!r}")
    return value


def flag(name: str, default: bool) -> bool:
    return _FLAGS[choice(name, tuple(_FLAGS), str(int(default)))]


def count(name: str, default: int, most: int) -> int:
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or not 1 <= int(value) <= most:
        raise ValueError(f"expected {name} to be a number from 1 to {most}, got {value!r}")
    return int(value)
