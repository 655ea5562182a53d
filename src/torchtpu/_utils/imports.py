"""Runs a function once a module has been imported, and never imports it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}


class _Watched(ModuleSpec):
    """Learns from importlib that its module has run. A loader could not, for the module that is importing torch."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            for callback in _callbacks[self.name]:
                callback(sys.modules[self.name])


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, others), None):
            spec.__class__ = _Watched
        return spec


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Has `callback` called with the module `name`: now if that is loaded, and else as soon as it is."""
    if not _callbacks:
        sys.meta_path.insert(0, _Finder())
    _callbacks.setdefault(name, []).append(callback)
    if not (module := sys.modules.get(name)):
        return
    if module.__spec__ and getattr(module.__spec__, "_initializing", False):
        module.__spec__.__class__ = _Watched
    else:
        callback(module)
