"""The recorder of emitted programs: that it notices a change, and cannot pass by recording nothing."""

import shutil
import sys
from pathlib import Path

import pytest
from emitted import recording, runner
from helpers import run_command

SINE = "%0 = abs(%arg0)\n%1 = sine(%0)\nreturn %1\n"
PRODUCT = "%0 = dot(%arg0, %arg1)\nreturn %0\n"


def recorded(folder, failure="", **texts_of):
    cases = {f"a/{name}": recording.Case(recording.save_programs(folder, x), failure) for name, x in texts_of.items()}
    folder.mkdir(exist_ok=True)
    recording.write(folder, cases)
    return folder


def differences(tmp_path, before, after, patterns=()):
    folders = recorded(tmp_path / "before", **before), recorded(tmp_path / "after", **after)
    return list(recording.differences(*folders, patterns))


def emitted(*arguments):
    return run_command([sys.executable, "-m", "emitted", *arguments], check=False)


def test_order_and_repeats_are_no_difference(tmp_path):
    assert differences(tmp_path, {"x": [SINE, PRODUCT]}, {"x": [PRODUCT, SINE, SINE]}) == []


def test_a_changed_program_is_paired_with_the_nearest_and_shown_without_its_renumbering(tmp_path):
    longer = "%0 = negate(%arg0)\n%1 = abs(%0)\n%2 = sine(%1)\nreturn %2\n"
    (found,) = differences(tmp_path, {"x": [PRODUCT, SINE]}, {"x": [longer]})
    lines = [line.strip() for line in found.splitlines()]
    assert [line.split()[0] for line in lines[:3]] == ["DIFFERS", "changed", "gone"]
    assert Path(lines[2].removeprefix("gone").strip()).read_text() == PRODUCT
    assert [line for line in lines if line[0] in "+-"] == ["+% = negate(%)"]


def test_a_change_of_wiring_alone_is_shown(tmp_path):
    (found,) = differences(tmp_path, {"x": [SINE]}, {"x": [SINE.replace("return %1", "return %0")]})
    assert "+return %0" in found


def test_cases_that_come_or_go_differ_unless_others_are_chosen(tmp_path):
    before, after = {"x[1]": [SINE], "y": [SINE]}, {"x[1]": [SINE], "z": [SINE]}
    assert [found.split() for found in differences(tmp_path, before, after)] == [["GONE", "a/y"], ["NEW", "a/z"]]
    assert differences(tmp_path, before, after, ["*/x[1]"]) == []


@pytest.mark.parametrize(
    ("cases", "patterns", "word"),
    [
        ({}, [], "EMPTY"),
        ({"x": []}, [], "EMPTY"),
        ({"x": [SINE]}, ["a/x", "a/misspelled"], "EMPTY"),
        ({"x": [SINE], "failure": "an error"}, [], "FAILED"),
    ],
)
def test_equal_recordings_that_prove_nothing_do_not_pass(tmp_path, cases, patterns, word):
    assert [found.split()[0] for found in differences(tmp_path, cases, cases, patterns)] == [word, word]


def test_a_folder_with_other_files_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "holds other files" in emitted("record", tmp_path).stderr
    assert (tmp_path / "notes.txt").exists()


def test_a_tree_that_would_get_another_trees_package_is_refused(tmp_path):
    (python := tmp_path / "tree/.venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    (tmp_path / "tree/tests").symlink_to(runner.ROOT / "tests")
    done = emitted("record", "--tree", tmp_path / "tree", tmp_path / "out", "workloads/tpu/mlp/fused")
    assert done.returncode == 1 and "expected the torchtpu of" in done.stdout


def test_a_recording_has_both_platforms_and_a_change_to_it_is_noticed(tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    done = emitted("record", "--cache", tmp_path / "cache", before, "workloads/*/mlp/fused")
    assert done.returncode == 0, done.stdout + done.stderr
    shutil.copytree(before, after)
    assert emitted("compare", before, after).returncode == 0

    cases = recording.read(after)
    assert list(cases) == ["workloads/cpu/mlp/fused", "workloads/tpu/mlp/fused"]
    for case in cases.values():
        texts = [(after / "programs" / f"{name}.mlir").read_text() for name in case.programs]
        case.programs = recording.save_programs(after, [text.replace("dot_general", "other") for text in texts])
    recording.write(after, cases)
    done = emitted("compare", before, after)
    assert done.returncode == 1
    assert done.stdout.count("DIFFERS") == 2 and "stablehlo.other" in done.stdout
