"""Each layer uses only those below it."""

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
