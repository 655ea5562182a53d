"""Each layer of the core includes only those below it."""

import re
from pathlib import Path

import pytest

CORE = Path(__file__).parents[1] / "csrc"
MAY_INCLUDE = {
    "pjrt": set(),
    "ir": {"c10", "fmt"},
    "engine": {"c10", "ir", "pjrt"},
    "lower": {"c10", "ir"},
    "device": {"c10", "ATen", "torch", "ir", "engine", "lower"},
    "bindings": {"c10", "ATen", "torch", "pybind11", "engine", "device"},
}


@pytest.mark.parametrize("layer", sorted(path.name for path in CORE.iterdir()))
def test_arrows_point_down(layer):
    included = {
        folder for path in (CORE / layer).iterdir() for folder in re.findall(r'#include [<"](\w+)/', path.read_text())
    }
    assert included - {layer, "sys"} <= MAY_INCLUDE[layer]
