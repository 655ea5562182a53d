"""Runs functions on several ranks, each in a process of its own. One start serves many functions."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import environment_with


def start(size, folder, cases, wrap=lambda rank: [], **variables):
    """A case is a function of this package, as "module.function", alone or in a tuple with its arguments."""
    cases = [[case] if isinstance(case, str) else case for case in cases]
    return [
        subprocess.Popen(
            [*wrap(rank), sys.executable, "-m", "ranks", str(folder), json.dumps(cases)],
            env=environment_with(
                {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "TORCH_TPU_CPU_DEVICES": size}
                | {"OMP_NUM_THREADS": 1, "TORCH_TPU_FALLBACK": "error"}
                | {"TORCH_TPU_CACHE_DIR": Path(folder, "cache")}
                | variables
            ),
            stdout=Path(folder, f"output{rank}").open("w"),
            stderr=subprocess.STDOUT,
        )
        for rank in range(size)
    ]


def run(size, cases, statuses=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        processes = start(size, folder, cases, **options)
        try:
            for process in processes:
                process.wait(timeout=1500)
        finally:
            for process in processes:
                process.kill()
        outputs = [Path(folder, f"output{rank}").read_text() for rank in range(size)]
    print(*outputs, sep="\n")
    assert [process.returncode for process in processes] == (statuses or [0] * size), "\n".join(outputs)
    return outputs
