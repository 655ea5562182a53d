"""The folders of the C++ core are layers: each includes only those below it, and none is a heap."""

import re
from pathlib import Path

import pytest

CORE = Path(__file__).parents[1] / "csrc"

# From the bottom up.
LAYERS = """
    pjrt  ir ir/passes ir/emit  peers
    engine/base engine/calls engine/plan engine/compile engine/execute engine/schedule engine/backends engine
    lower lower/ops
    device/runtime device/storage device/dispatch device/capture device/aten
    distributed  bindings
""".split()  # noqa: SIM905

# Of what lies below and of the libraries, a part of the tree may use only this.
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


def sources(layer):
    return [path for path in (CORE / layer).iterdir() if path.is_file()]


def includes(layer):
    return {header for path in sources(layer) for header in re.findall(r'#include [<"](\w+/[^>"]+)', path.read_text())}


def test_every_folder_is_a_layer():
    assert {str(path.parent.relative_to(CORE)) for path in CORE.rglob("*.*")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_arrows_point_down(layer):
    part = layer.partition("/")[0]
    assert {header.partition("/")[0] for header in includes(layer)} - {part, "sys"} <= MAY_INCLUDE[part]
    assert {header.rpartition("/")[0] for header in includes(layer)}.isdisjoint(LAYERS[LAYERS.index(layer) + 1 :])


@pytest.mark.parametrize("layer", LAYERS[LAYERS.index("engine/base") : LAYERS.index("engine/backends")])
def test_the_engine_reaches_a_plugin_only_through_its_backends(layer):
    assert {header for header in includes(layer) if header.startswith("pjrt/")} <= {
        "pjrt/api.h",  # For its type of error.
        "pjrt/compile_options.h",  # They are part of a program's name.
    }


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "lower/ops"])
def test_a_folder_has_few_modules(layer):
    assert len({path.stem for path in sources(layer)}) <= 14
