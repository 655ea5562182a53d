"""Starts the processes that record each suite: this tree's recorder, on the recorded tree's package and tests."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from emitted import recording

ROOT = Path(__file__).resolve().parents[2]

# The suites, and the processes that each takes. A case is named SUITE/PLATFORM/REST.
SUITES = {"workloads": 1, "sweep": 1, "shapes": 1, "slices": 1, "rank0": 1, "ranks2": 2, "ranks3": 3, "ranks4": 4}
_SECONDS_FOR_A_SUITE = 3600


def record(out, patterns, tree, cache):
    if tree and not _python_of(tree).exists():
        raise FileNotFoundError(f"expected an environment with that tree's torchtpu, found no {_python_of(tree)}")
    _clear(out)
    cases = {}
    for suite in SUITES:
        if recording.matches(suite, [pattern.partition("/")[0] for pattern in patterns]):
            started = time.monotonic()
            found = _record_suite(suite, out.resolve(), patterns, tree and tree.resolve(), cache.resolve())
            print(f"{suite}: {recording.summary(found)}, {time.monotonic() - started:.0f} s", flush=True)
            cases |= found
    recording.write(out, cases)
    return cases


def _python_of(tree):
    return tree / ".venv/bin/python"


def _clear(out):
    if out.exists() and {path.name for path in out.iterdir()} - {"cases.json", "programs", "logs"}:
        raise FileExistsError(f"expected a new folder or an earlier recording, got {out}, which holds other files")
    shutil.rmtree(out, ignore_errors=True)
    (out / "logs").mkdir(parents=True)


def _record_suite(suite, out, patterns, tree, cache):
    size, root = SUITES[suite], tree or ROOT
    with tempfile.TemporaryDirectory() as folder:
        # The processes find this package in their working folder, ahead of any that the recorded tree has.
        Path(folder, "emitted").symlink_to(Path(__file__).resolve().parent)
        job = {"suite": suite, "size": size, "patterns": patterns, "is_other_tree": bool(tree)}
        job |= {"out": str(out), "tree": str(root), "cache": str(cache), "folder": folder}
        # The caller's own settings would change the programs.
        variables = {name: x for name, x in os.environ.items() if not name.startswith(("TORCH_TPU_", "DISTURB_"))}
        variables |= {"PYTHONPATH": os.pathsep.join(str(root / name) for name in ("tests", "benchmarks"))}
        variables |= {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [_python_of(tree) if tree else sys.executable, "-m", "emitted.worker"]
        logs, processes = [out / "logs" / f"{suite}.{rank}.log" for rank in range(size)], []
        try:
            for rank, path in enumerate(logs):
                with path.open("w") as log:
                    arguments = [*command, json.dumps(job | {"rank": rank})]
                    processes.append(subprocess.Popen(arguments, cwd=folder, env=variables, stdout=log, stderr=log))
            failed = _wait(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        results = Path(folder, "results")
        lines = results.read_text().splitlines() if results.exists() else []
    cases = {name: recording.Case(programs, failure) for name, programs, failure in map(json.loads, lines)}
    if failed is not None:
        cases[suite] = recording.Case([], f"{logs[failed].read_text()}\nThe suite did not finish: see {logs[failed]}")
    return cases


def _wait(processes):
    """Gives the rank that failed first, if any. The others would wait for it."""
    deadline = time.monotonic() + _SECONDS_FOR_A_SUITE
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses):
            return next(rank for rank, status in enumerate(statuses) if status)
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return statuses.index(None)
        time.sleep(0.1)
