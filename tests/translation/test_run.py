"""`torchtpu run`, and `torch.tpu.translate_cuda`. Each test starts a process, since translation cannot be undone."""

import functools
import json
import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import assert_close, run_command, run_on_two_ranks, run_python, run_torchtpu

HERE = Path(__file__).parent
GPT = HERE.parent / "scripts" / "gpt_for_cuda.py"
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=localhost",
    "--nproc-per-node=2",
]
SUMMARY = 'torchtpu: translated for "tpu"'


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def test_the_idioms_of_cuda_scripts():
    done = run_torchtpu("run", "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "idioms.py", PYTEST_ADDOPTS=None)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 70


def test_nothing_about_cuda_is_patched_unless_that_is_asked_for():
    device = torch.device("cuda")
    assert device.type == "cuda" and device != torch.device("tpu") and not torch.ones(1, device="tpu").is_cuda
    assert type(torch.cuda) is type(torch) is type(sys) and torch.cuda.is_available.__module__ == "torch.cuda"
    assert "cuda" not in vars(torch.Tensor) and "is_cuda" not in vars(torch.Tensor)


@functools.cache
def on_the_cpu(ranks):
    with tempfile.TemporaryDirectory() as folder:
        spawn = ["spawn", Path(folder, "store")] if ranks > 1 else []
        return json.loads(run_command([sys.executable, GPT, "cpu", *spawn]).stdout)


def assert_trains_as_the_cpu(done, ranks, dtype=torch.bfloat16):
    report, expected = json.loads(done.stdout), on_the_cpu(ranks)
    assert report["on_tpu"] and report["fused"] and report["dtype"] == str(dtype) and not expected["on_tpu"]
    assert_close(report["losses"], expected["losses"], rtol=0, atol=4 * torch.finfo(dtype).eps)
    assert report["sample"] == expected["sample"] == list(range(1, 9))
    assert report["steady"]["compiles"] == 0 and report["steady"]["fallbacks"] == {}
    assert done.stderr.count(SUMMARY) == 1 and "Warning" not in done.stderr
    assert re.search(rf"autocast +{str(dtype)[6:]} .*gpt_for_cuda.py:\d+", done.stderr)
    assert ('backend "nccl"' in done.stderr) == (ranks > 1)


@pytest.mark.parametrize(("option", "dtype"), [("compile", torch.bfloat16), ("float16", torch.float16)])
def test_a_script_trains_in_mixed_precision(option, dtype):
    assert_trains_as_the_cpu(run_torchtpu("run", GPT, option), 1, dtype)


def test_under_torchrun():
    assert_trains_as_the_cpu(run_on_two_ranks("-m", "torchtpu", "run", GPT), 2)


@pytest.mark.long
def test_around_torchrun():
    assert_trains_as_the_cpu(run_torchtpu("run", *TORCHRUN, GPT), 2)


def test_in_spawned_workers(tmp_path):
    assert_trains_as_the_cpu(run_torchtpu("run", GPT, "spawn", tmp_path / "store", TORCH_TPU_CPU_DEVICES=None), 2)


def test_a_script_runs_as_python_would_run_it(tmp_path):
    write(tmp_path / "my scripts" / "beside.py", "import torch\nkind = torch.device('tpu').type")
    script = write(
        tmp_path / "my scripts" / "train.py",
        """
        import atexit, pickle, sys, beside

        class Own: pass

        log = open(sys.argv[-1], "w")
        log.write("never closed")
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
        print(__name__, __file__ == sys.argv[0], sys.argv[1:-1], beside.kind, "é")
        sys.exit(7)
        """,
    )
    script.write_bytes(b"\xef\xbb\xbf" + script.read_bytes().replace(b"\n", b"\r\n"))
    arguments = ["-m", "--package=x", "--", "-h"]
    done = run_torchtpu("run", script, *arguments, tmp_path / "log", check=False, TMPDIR=tmp_path)
    assert (done.returncode, done.stdout) == (7, f"__main__ True {arguments} cuda é\nOwn\n")
    assert (tmp_path / "log").read_text() == "never closed" and not list(tmp_path.glob("torchtpu-*"))


def test_an_installed_package_sees_cuda_if_it_is_run_or_named(tmp_path):
    packages = tmp_path / "site-packages"
    write(tmp_path / "checkout" / "peft" / "__init__.py", "import torch\nsees = torch.cuda.is_available()")
    for name in ("trainer", "named", "other"):
        write(packages / name / "__init__.py", "import torch\nsees = torch.cuda.is_available()")
    main = (
        "import sys, trainer, named, other, peft\nprint(*(x.sees for x in (trainer, named, other, peft)), sys.argv[1:])"
    )
    write(packages / "trainer" / "__main__.py", main)
    variables = {"PYTHONPATH": f"{packages}{os.pathsep}{tmp_path / 'checkout'}"}
    done = run_torchtpu("run", "--package", "named", "-m", "trainer", "--rate", "1", **variables)
    assert done.stdout == "True True False False ['--rate', '1']\n"


def test_a_failure_shows_the_scripts_line_and_then_the_summary(tmp_path):
    script = write(tmp_path / "train.py", "import torch\ntorch.ones(1).cuda()\nimport my_kernels_cuda")
    done = run_torchtpu("run", script, check=False)
    before, after = done.stderr.split(SUMMARY)
    assert done.returncode == 1 and re.findall(r'File "(.*)", line (\d+)', before) == [(str(script), "3")]
    assert "Pallas" in before and re.search(r"\.cuda\(\) .*train.py:2", after)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["gone.py"], "no file 'gone.py'"), (["-m", "gone"], "none named 'gone'")]
)
def test_a_missing_program_is_named(arguments, message):
    done = run_torchtpu("run", *arguments, check=False)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_one_call_serves_a_notebook_that_has_compiled_already():
    script = """
        import pytest, torch
        step, early = torch.compile(lambda x: x + x.is_cuda), torch.device("cuda")
        x = torch.zeros(1, device="tpu")
        assert step(x).item() == 0
        summary = torch.tpu.translate_cuda()
        assert "nothing" in repr(summary) and torch.tpu.translate_cuda()
        assert step(x).item() == 1 and torch.ones(1, device="cuda").is_tpu and '"cuda" devices' in repr(summary)
        with pytest.raises(NotImplementedError, match="before translate_cuda"):
            torch.ones(1, device=early)
    """
    run_python(script)


def test_a_rehearsal_takes_a_script_for_cuda():
    done = run_torchtpu("rehearse", "--target", "cpu", "--cuda", "--json", os.devnull, GPT)
    assert SUMMARY in done.stderr and "CPU" in done.stdout
