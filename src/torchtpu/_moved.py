"""Keeps the module names importable that users' pickles may hold, although those modules live elsewhere."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A pickle names the module of each class and function in it. These have some that `torch.tpu` exports, gives or raises.
NEW_NAMES = {
    "torchtpu._chipless": "torchtpu._targets.aot",
    "torchtpu._hints": "torchtpu._runtime.padding",
    "torchtpu._inspection": "torchtpu._debug",
    "torchtpu._inspection.explain": "torchtpu._debug.explain",
    "torchtpu._inspection.numerics": "torchtpu._debug.numerics",
    "torchtpu._modes": "torchtpu._runtime.modes",
}


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in NEW_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever is in `sys.modules` afterwards, so both names mean one module.
        sys.modules[module.__name__] = importlib.import_module(NEW_NAMES[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Importer())
