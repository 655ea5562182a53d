"""The tools that tell why a run is slow, big or wrong, each down to the right line."""

import logging
import re
import warnings
from pathlib import Path

import planted
import pytest
import strict_plugin
import torch
from chipless import compiled_programs
from helpers import counting, line_of, run_python, run_torchtpu
from torch import nn

from torchtpu import _C

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"


@pytest.fixture(autouse=True)
def nothing_compiled():
    _C.forget_programs()


def trainer():
    model = nn.Linear(8, 8).to("tpu")
    optimizer = torch.optim.SGD(model.parameters())

    def step(rows=4, power=2.0):
        loss = model(torch.ones(rows, 8).to("tpu")).abs().pow(power).mean()  # the forward pass
        loss.backward()
        optimizer.step()  # the step
        optimizer.zero_grad()
        return loss.item()  # the read

    return step


@pytest.mark.filterwarnings("ignore:.*has no kernel")
@pytest.mark.parametrize(
    ("problem", "finding"),
    [
        ("recompile", r"dimension 0 of the input at {} went from 128 to 131"),
        ("read", r"10x +{} +bool\[\]"),
        ("fallback", r"1x +{} +aten::_linalg_eigvals"),
        ("leak", r"Made at\n1.56 MiB +50 +{}"),
        ("nan", r"gave nan in .*\n  in the backward pass of {}"),
    ],
)
def test_a_planted_problem_is_found_at_its_line_as_the_page_shows(problem, finding, capsys):
    try:
        getattr(planted, problem)()
        output = capsys.readouterr().out
    except FloatingPointError as error:
        output = str(error)
    torch.tpu.reset_stats()
    line = line_of(problem, planted.__file__)
    assert re.search(finding.format(re.escape(line)), output), output
    assert re.search(finding.format(re.escape(Path(line).name)), PAGE.read_text())


def test_a_steady_step_is_one_cut_and_one_read_and_explaining_changes_nothing():
    step = trainer()
    step()
    with counting() as counts, torch.tpu.explain() as report:
        step()
    assert (counts["compiles"], counts["launches"], report.compiles, report.fallbacks) == (0, 1, [], [])
    assert [(cut.reason, cut.line) for cut in report.cuts] == [("the end of a step", line_of("the step", __file__))]
    assert [read.line for read in report.host_reads] == [line_of("the read", __file__)]


def test_a_loop_that_keeps_compiling_warns_once_and_others_do_not():
    step = trainer()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in range(20, 50):
            step(rows)
        assert not caught
        for power in range(12):
            step(power=2.1 + power / 10)
    (warning,) = caught
    assert f"a constant argument of pow() at {line_of('the forward pass', __file__)}" in str(warning.message)


def test_a_compile_after_the_warm_up_can_be_an_error():
    step = trainer()
    with torch.tpu.forbid_compiles(after_steps=1):
        for _ in range(4):
            step()
        with pytest.raises(RuntimeError, match=f"{line_of('the forward pass', __file__)} went from 4 to 5"):
            step(rows=5)
    assert step(rows=6) > 0


def test_the_logger_says_the_same_only_when_asked(caplog):
    step = trainer()
    with caplog.at_level(logging.DEBUG):
        step()
        assert not [record for record in caplog.records if record.name == "torchtpu"]
    with caplog.at_level(logging.DEBUG, "torchtpu"):
        step(rows=5)
    assert sorted(message.split()[0] for message in caplog.messages) == ["compile", "cut", "read"]


def test_torch_logs_turns_it_on():
    done = run_python('import torch; torch.ones(2, device="tpu").sum().item()', TORCH_LOGS="+torchtpu")
    assert "compile at <string>:1" in done.stderr and "cut at <string>:1: a host read" in done.stderr


def test_live_tensors_count_a_storage_once():
    big = torch.ones(1 << 24, device="tpu")  # the largest
    _view = big[1:]
    found = torch.tpu.LiveTensor(1 << 26, line_of("the largest", __file__))
    assert torch.tpu.live_tensors().count(found) == 1
    del big, _view
    assert found not in torch.tpu.live_tensors()


def test_the_first_infinity_stops_a_run_and_a_mask_does_not():
    x = torch.tensor([1.0, 0, 2]).to("tpu")
    with torch.tpu.detect_nonfinite():
        assert x.masked_fill(x == 0, -torch.inf).mul(2).softmax(0)[1] == 0
        with pytest.raises(FloatingPointError, match=rf"log_.* -inf .* at \[1\]\n  at {line_of('log', __file__)}"):
            x.log_()  # log
    assert torch.tpu.eager_mode is torch.tpu.EagerMode.FUSED


@torch.library.custom_op("inspection_tests::faulty", mutates_args=[])
def faulty(x: torch.Tensor) -> torch.Tensor:
    return x + (0 if x.is_cpu else 0.01)


def test_the_first_op_that_differs_from_the_cpu_stops_a_run():
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.MaxPool1d(2), nn.TransformerEncoderLayer(4, 2, 8)
    model, x = nn.Sequential(*layers).to("tpu"), torch.randn(2, 4, 10).to("tpu")
    with torch.tpu.compare_with_cpu() as passed_over:
        model(x).sin().sum().backward()
        torch.optim.Adam(model.parameters()).step()
        with pytest.raises(AssertionError, match=f"(?s)faulty.* differs from the CPU .*{line_of('differs', __file__)}"):
            faulty(x)  # differs
    assert "aten.native_dropout.default" in passed_over


@pytest.mark.parametrize("call", ["PJRT_Client_Compile", "PJRT_LoadedExecutable_Execute"])
def test_a_failure_names_the_op_and_the_line_and_saves_its_program(call, tmp_path):
    script = f"""import strict_plugin, torch
x = torch.ones(3).to("tpu")
strict_plugin.fail("{call}", count=100)
x.cumsum(0)[-1].item()
"""
    variables = {"TORCH_TPU_PLATFORM": strict_plugin.path(), "TMPDIR": tmp_path}
    error = run_python(script, check=False, TORCH_TPU_LAUNCH_BLOCKING=1, **variables).stderr
    assert "cumsum() issued at <string>:4" in error
    saved = Path(re.search(r"torchtpu replay (\S+)", error)[1])
    assert "runs on zeros" in run_torchtpu("replay", saved).stdout
    if "Compile" in call:
        saved.write_text(saved.read_text().replace("stablehlo.add", "stablehlo.odd"))
        done = run_torchtpu("replay", saved, check=False)
        assert done.returncode == 2 and "stablehlo.odd" in done.stderr


@pytest.mark.libtpu
@pytest.mark.parametrize(("op", "status", "words"), [("add", 0, "It compiles for v5e"), ("odd", 2, "stablehlo.odd")])
def test_a_saved_program_is_replayed_for_a_tpu(op, status, words, tmp_path):
    with compiled_programs() as programs:
        torch.ones(3).to("tpu").cumsum(0).cpu()
    (tmp_path / "saved.mlir").write_text(programs[0].replace("stablehlo.add", f"stablehlo.{op}"))
    done = run_torchtpu("replay", "--target", "v5e", tmp_path / "saved.mlir", check=False)
    assert done.returncode == status and words in done.stdout + done.stderr
