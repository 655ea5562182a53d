"""The Python package has no import cycle, its folders are layers, and only one package touches PyTorch's private parts.

An import counts wherever it is: at the top of a file, inside a function, or as a module's name in a string.
"""

import ast
import graphlib
import importlib.machinery
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import run_python

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src"
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "torchtpu").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in PATHS.items()}

# Any part but these themselves may import them.
BASE = {"_torch_compat", "_utils", "_locations"}
# What else each part may import, from the bottom up.
MAY_IMPORT = {
    "_torch_compat": set(),
    "_utils": set(),
    "_locations": set(),
    "_targets": set(),
    "_decompositions": set(),
    "_optimizers": set(),
    "_late_errors": set(),
    "_cache": {"_targets"},
    "_runtime": {"_targets", "_cache"},
    "_distributed": {"_targets", "_runtime"},
    "_debug": {"_runtime"},
    "_kernels": {"_targets", "_runtime", "_decompositions"},
    "_compile": {"_runtime", "_decompositions", "_kernels"},
    "_rehearsal": {"_targets", "_cache", "_runtime", "_distributed"},
    "_sharing": set(),
    "_translation": {"_targets", "_runtime", "_distributed"},
    "tpu": {"_targets", "_runtime"},
    "integrations": {"_targets", "_distributed", "_decompositions", "_kernels", "tpu"},
    "_commands": {"_targets", "_cache", "_runtime", "_rehearsal", "_translation", "tpu"},
    "_moved": set(),
    "_other_torch": set(),
    "_autoload": {"_targets", "_other_torch"},
    "__main__": {"_commands"},
    "__init__": {"_autoload", "_moved"},
}
# What these may import too, but only when it is first needed, so that `import torch` stays quick.
MAY_IMPORT_LATER = {
    "tpu": {"_debug", "_kernels", "_compile", "_rehearsal", "_translation"},
    "_moved": {"_targets", "_runtime", "_debug"},
    "_autoload": set(MAY_IMPORT) - {"_commands", "_moved", "_autoload", "__main__", "__init__"},
}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def names_imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these tests"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[a-z]+(\.\w+)+", str(node.value)):
            yield node.value


def imports_of(module, only_at_top=False):
    """Our modules that `module` imports, with the packages around them that are not around `module` too."""
    found, tree = set(), TREES[module]
    if only_at_top:
        tree = ast.Module([node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)], [])
    for name in names_imported(tree):
        prefixes = [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
        ours = [prefix for prefix in prefixes if prefix in PATHS]
        found.update(x for x in ours if not module.startswith(f"{x}.") or (x == ours[0] and x != "torchtpu"))
    return found - {module}


def test_no_module_imports_itself_through_others():
    graphlib.TopologicalSorter({module: imports_of(module) for module in PATHS}).prepare()


def test_imports_inside_functions_and_by_name_are_seen():
    assert "torchtpu._compile.backend" in imports_of("torchtpu._autoload")
    assert "torchtpu._rehearsal.report" in imports_of("torchtpu.tpu")


@pytest.mark.parametrize("part", sorted({part_of(module) for module in PATHS}))
def test_pythons_arrows_point_down(part):
    def imported(**options):
        return {part_of(other) for x in PATHS if part_of(x) == part for other in imports_of(x, **options)} - {part}

    allowed = MAY_IMPORT[part] | (set() if part in BASE else BASE)
    assert imported(only_at_top=True) <= allowed
    assert imported() <= allowed | MAY_IMPORT_LATER.get(part, set())
    assert imported() <= set(list(MAY_IMPORT)[: list(MAY_IMPORT).index(part)])


def test_each_package_says_its_job():
    assert all(ast.get_docstring(TREES[module]) for module, path in PATHS.items() if path.name == "__init__.py")


def test_no_folder_of_tests_has_the_name_of_a_module():
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != TESTS.resolve()]
    names = {path.parent.name for path in TESTS.glob("*/test_*.py")}
    assert not [
        x for x in names if x in sys.stdlib_module_names or importlib.machinery.PathFinder.find_spec(x, elsewhere)
    ]


def test_importing_torch_and_using_the_device_load_neither_dynamo_nor_jax():
    script = """
        import sys, torch
        assert not [name for name in sys.modules if name.startswith(("torchtpu._decompositions", "torchtpu._compile"))]
        (torch.ones(2, device="tpu", requires_grad=True) + 1).sum().backward()
        torch.tpu.synchronize()
        assert not {"torch._dynamo", "torch._functorch.partitioners", "sympy", "jax"} & sys.modules.keys()
    """
    run_python(script)


# ---- Only torchtpu._torch_compat touches PyTorch's private parts ----

COMPAT = "torchtpu._torch_compat"
# These patch other libraries, whose private attributes they must use. Their uses of PyTorch are still checked.
PATCHES_OF_LIBRARIES = {
    f"torchtpu.integrations.{name}" for name in ("accelerate", "helion", "lightning", "transformers")
}
OF_PYTHON_AND_JAX = {"_exit", "_getframe", "_replace", "_splash_attention_bwd"}


def is_private(name):
    return (name.startswith("_") and not name.endswith("__")) or name == "experimental"


def is_aten_op(name):
    return hasattr(torch.ops.aten, name)


def our_names():
    nodes = [node for module, tree in TREES.items() if not module.startswith(COMPAT) for node in ast.walk(tree)]
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return defined | {node.attr for node in stored if root_of(node) == "self"}


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def private_uses(tree, allowed):
    """`allowed` tells which private attributes of objects, whose types the source does not show, are not PyTorch's."""
    from_torch = set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (getattr(node, "module", None) or alias.name).split(".")[0] in ("torch", "functorch"):
                from_torch.add(alias.asname or alias.name.split(".")[0])
    for name in names_imported(tree):
        if name.startswith("torch.") and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_torchs = root_of(node) in from_torch
            if is_torchs and not isinstance(node.ctx, ast.Load):
                yield f"{ast.unparse(node)} ="
            elif is_private(node.attr) and not is_aten_op(node.attr) and (is_torchs or not allowed(node.attr)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and node.args:
            function, is_torchs = ast.unparse(node.func), root_of(node.args[0]) in from_torch
            name = getattr(node.args[1], "value", None) if len(node.args) > 1 else None
            changes = function.endswith(("setattr", "delattr", "patch.object"))
            reads = function in ("getattr", "hasattr") and isinstance(name, str) and is_private(name)
            if (changes and is_torchs) or (reads and (is_torchs or not allowed(name))):
                yield ast.unparse(node)


def test_no_other_module_uses_a_private_part_of_pytorch():
    known = our_names() | OF_PYTHON_AND_JAX | {"_initializing"}  # That is importlib's.
    found = {
        module: list(private_uses(tree, lambda name, module=module: module in PATCHES_OF_LIBRARIES or name in known))
        for module, tree in TREES.items()
        if not module.startswith(COMPAT)
    }
    assert {module: uses for module, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    ("source", "is_refused"),
    [
        ("import torch._dynamo", True),
        ("def f():\n from torch.utils import _pytree", True),
        ("from torch.fx.experimental.symbolic_shapes import guard_int", True),
        ("import_module('torch._inductor')", True),
        ("import torch; torch._C.DispatchKey", True),
        ("import torch.distributed as dist; dist.barrier = None", True),
        ("from torch import nn; setattr(nn.Module, 'to', None)", True),
        ("op._schema", True),
        ("getattr(x, '_local_tensor', x)", True),
        ("import torch; torch._foreach_add(x, 1); torch.ops.aten._to_copy(x); x._values()", False),
    ],
)
def test_the_search_for_private_uses_finds_them(source, is_refused):
    assert bool(list(private_uses(ast.parse(source), lambda _: False))) == is_refused


def test_whatever_of_ours_replaces_an_attribute_of_pytorch_comes_from_that_package():
    """The source cannot show a patch that is made through a variable, so this looks at PyTorch afterwards."""
    script = """
        import json, os, sys, types, torch, torchtpu
        import torch.distributed.checkpoint, torch.nn.attention.flex_attention
        found, ours = {}, os.path.dirname(torchtpu.__file__)
        with torch.tpu.rehearse("v5e-8"):
            modules = [x for name, x in list(sys.modules.items()) if name.split(".")[0] == "torch"]
            modules = [x for x in modules if not x.__name__.startswith("torchtpu")]
            classes = [x for module in modules for x in list(vars(module).values()) if issubclass(type(x), type)]
            for owner in modules + classes:
                for name, value in list(vars(owner).items()):
                    if type(value) is types.FunctionType and value.__code__.co_filename.startswith(ours):
                        found[name] = os.path.relpath(value.__code__.co_filename, ours).split(os.sep)[0]
        print(json.dumps(found))
    """
    found = json.loads(run_python(script).stdout)
    assert found.pop("rendezvous") == "_distributed"  # A rehearsal hands it to `patched_rendezvous`.
    assert set(found.values()) == {"_torch_compat"} and {"adam", "_make_grads", "_validate_device"} <= found.keys()
