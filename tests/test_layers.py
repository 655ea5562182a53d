"""Each layer uses only those below it."""

import ast
import re
from pathlib import Path

import pytest

CORE = Path(__file__).parents[1] / "csrc"
MAY_INCLUDE = {
    "pjrt": set(),
    "ir": {"c10", "fmt"},
    "peers": {"ir", "netinet"},
    "engine": {"c10", "ir", "pjrt", "peers"},
    "lower": {"c10", "ir"},
    "device": {"c10", "ATen", "torch", "pjrt", "ir", "engine", "lower"},
    "distributed": {"c10", "ATen", "torch", "engine", "device"},
    "bindings": {"c10", "ATen", "torch", "pybind11", "internal", "ir", "engine", "device", "distributed"},
}


@pytest.mark.parametrize("layer", sorted(path.name for path in CORE.iterdir()))
def test_arrows_point_down(layer):
    included = {
        folder for path in (CORE / layer).iterdir() for folder in re.findall(r'#include [<"](\w+)/', path.read_text())
    }
    assert included - {layer, "sys"} <= MAY_INCLUDE[layer]


PACKAGE = Path(__file__).parents[1] / "src" / "torchtpu"
# Any part may import the package's own modules. What is loaded on first use is imported in a function.
MAY_IMPORT = {
    ".": set(),
    "_decompositions": set(),
    "_inspection": set(),
    "_late_errors": set(),
    "_rehearsal": set(),
    "_kernels": {"_decompositions"},
    "_compile": {"_decompositions", "_kernels"},
    "tpu": set(),
    "integrations": {"_decompositions", "_kernels", "tpu"},
    "_commands": {"_rehearsal", "tpu"},
}


def imported_parts(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
            yield from (part for name in names for part in re.findall(r"^\.?torchtpu\.(\w+)", name))


@pytest.mark.parametrize("part", sorted({".", *(path.parent.name for path in PACKAGE.glob("*/*.py"))}))
def test_pythons_arrows_point_down(part):
    paths = set(PACKAGE.glob("*.py") if part == "." else (PACKAGE / part).rglob("*.py")) - {PACKAGE / "__main__.py"}
    imported = {name for path in paths for name in imported_parts(path)}
    assert imported & set(MAY_IMPORT) - {part} <= MAY_IMPORT[part]
