"""libtpu is optional. Its absence is said plainly, and is never taken for the compiler's verdict."""

import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from chipless import NO_LIBTPU, compile_for_v5e, recording_for
from helpers import run_command

from torchtpu import _C, _chipless, _chips, _commands, _platform
from torchtpu._chipless import MissingCompilerError, RefusedProgramError
from torchtpu._rehearsal.report import Report

ROOT = Path(__file__).parents[1]
MALFORMED = "module { func.func @main() -> tensor<f32> { return } }"


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setattr(_platform, "libtpu", lambda: "")
    monkeypatch.setattr(_chipless, "topology", _chipless.topology.__wrapped__)  # It remembers those that it has made.


def test_a_missing_compiler_is_no_refusal(no_libtpu):
    with recording_for("v5e") as observer:
        _held = torch.ones(3).to("tpu").neg()
    report = Report(observer, _chips.parse_target("v5e"))
    for ask in (lambda: compile_for_v5e(MALFORMED), torch.tpu.rehearse("v5e").__enter__, report.to_dict):
        with pytest.raises(MissingCompilerError, match=r"extra \[tpu\]") as caught:
            ask()
        assert isinstance(caught.value, RuntimeError) and not isinstance(caught.value, RefusedProgramError)


def test_a_refusal_is_no_missing_compiler(monkeypatch):
    """The CPU plugin's compiler stands in for libtpu's."""
    torch.tpu.init()
    monkeypatch.setattr(_chipless, "topology", lambda *_: types.SimpleNamespace(compile=_C.compile_here))
    with pytest.raises(RefusedProgramError, match="return") as caught:
        compile_for_v5e(MALFORMED)
    assert isinstance(caught.value, RuntimeError) and not isinstance(caught.value, MissingCompilerError)


@pytest.mark.parametrize("command", [["rehearse"], ["precompile", "-o", "bundle"]], ids=lambda command: command[0])
def test_a_command_names_the_extra_before_it_runs_the_script(no_libtpu, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("print('started')")
    assert _commands.main([*command, "--target", "v5e-1", "train.py"]) == 2
    said = capsys.readouterr()
    assert (said.out, "extra [tpu]" in said.err) == ("", True)


@pytest.mark.parametrize("target", ["test-tpu", "cycles"])
def test_a_target_that_needs_it_fails_before_it_sets_anything_up(target, tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    done = run_command(["make", "-C", tmp_path, target], check=False, MAKEFLAGS=None)
    assert done.returncode != 0 and "extra [tpu]" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["Makefile"]


@pytest.mark.parametrize(("is_installed", "outcome"), [(False, "1 passed, 2 skipped"), (True, "3 passed")])
def test_the_marker_skips_only_where_it_is_absent_and_the_run_says_so(is_installed, outcome, tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('n', [0, *(pytest.param(n, marks=pytest.mark.libtpu) for n in (1, 2))])\n"
        "def test_one(n): pass\n"
    )
    script = f"import sys, pytest, chipless; chipless.HAS_LIBTPU = {is_installed}; sys.exit(pytest.main())"
    options = "-p", "conftest", "-p", "no:cacheprovider", "-c", ROOT / "pyproject.toml"
    *_, last_but_one, last = run_command([sys.executable, "-c", script, *options, tmp_path]).stdout.splitlines()
    assert outcome in last
    assert (last_but_one == f"2 skipped: {NO_LIBTPU}") != is_installed
