"""After an upgrade of PyTorch, a failure in this folder names what to port. So nothing may lack a test here."""

import ast
import re
from pathlib import Path

import pytest

from torchtpu import _torch_compat

MODULES = sorted(Path(_torch_compat.__file__).parent.glob("*.py"))


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.stem)
def test_each_name_has_a_test_here(module):
    body = ast.parse(module.read_text()).body
    names = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    names |= {alias.asname for node in body if isinstance(node, ast.ImportFrom) for alias in node.names if alias.asname}
    names |= {node.targets[0].id for node in body if isinstance(node, ast.Assign)}
    prefix, tests = ("compat", "private_names") if module.stem == "__init__" else (module.stem, module.stem)
    tested = set(re.findall(rf"{prefix}\.(\w+)", Path(__file__).with_name(f"test_{tests}.py").read_text()))
    assert {name for name in names if not name.startswith("_")} <= tested
