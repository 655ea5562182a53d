"""Catches the programs of a case. It uses only what every recorded tree has: public names and the tests' helpers."""

import contextlib
import gc
import json
import os
import random
import re
import time
import traceback
from pathlib import Path

import chipless
import numpy
import torch

from emitted import recording
from torchtpu import _C

_LOCATION = re.compile(r' loc\(".*"\)$', re.M)


class Recorder:
    """Make it before a test is imported, since it replaces helpers that they import by name."""

    def __init__(self, job):
        self.job = job
        self._dumps = Path(job.folder, f"dumps{job.rank}")
        self._dumps.mkdir()
        os.environ["TORCH_TPU_DUMP_DIR"] = str(self._dumps)
        self._live, self._rehearsed = [], []
        self._started = time.monotonic()
        self._watch_helpers()
        _count_loads_as_compiles()

    def wants(self, name):
        return recording.matches(f"{self.job.suite}/{name}", self.job.patterns)

    def path_of(self, test_file):
        (path,) = Path(self.job.tree, "tests").rglob(test_file)
        return path

    def begin(self):
        """A case has the same programs whichever ran before it."""
        gc.collect(0)
        _C.forget_programs()
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):  # OpInfo's samples draw from all three.
            seed(0)
        torch.tpu.reset_stats()

    def end(self, with_live=True):
        """Gives the texts since the last call. Without `with_live`, only those that rehearsals have printed."""
        with contextlib.suppress(Exception):  # A case that failed must not leave its work to the next.
            torch.tpu.synchronize()
        for path in self._dumps.iterdir():
            self._live.append(path.read_text())
            path.unlink()
        texts = {_LOCATION.sub("", text) for text in (*self._rehearsed, *(self._live if with_live else ()))}
        self._live, self._rehearsed = [], []
        return texts

    def run(self, function, target=None, has_data=True):
        """Gives the programs of `function`, for the CPU plugin or the TPU `target`, and how it failed if it did."""
        self.begin()
        failure = ""
        try:
            with chipless.recording_for(target, has_data) if target else contextlib.nullcontext():
                function()
                torch.tpu.synchronize()
        except Exception:
            failure = traceback.format_exc()
        return self.end(with_live=not target), failure

    def save(self, name, texts, failure):
        name, programs = f"{self.job.suite}/{name}", recording.save_programs(self.job.out, texts)
        with Path(self.job.folder, "results").open("a") as results:
            print(json.dumps([name, programs, failure]), file=results)
        started, self._started = self._started, time.monotonic()
        print(f"{self._started - started:.1f} s, {len(programs)} programs: {name}\n{failure}", end="", flush=True)

    def _watch_helpers(self):
        compiled_programs, recording_for = chipless.compiled_programs, chipless.recording_for
        rehearse = torch.tpu.rehearse

        @contextlib.contextmanager
        def watched_compiled_programs():
            """It sends the dumps to a folder of its own."""
            with compiled_programs() as programs:
                yield programs
            self._live += programs

        @contextlib.contextmanager
        def watched_recording_for(*arguments, **options):
            with recording_for(*arguments, **options) as observer:
                yield observer
            self._rehearsed += [program.text for program in observer.programs]

        @contextlib.contextmanager
        def watched_rehearse(*arguments, **options):
            def keep():
                self._rehearsed += [program.stablehlo for program in report.programs]

            with rehearse(*arguments, **options) as report:
                clear = report.clear
                report.clear = lambda: keep() or clear()
                yield report
            keep()

        chipless.compiled_programs, chipless.recording_for = watched_compiled_programs, watched_recording_for
        torch.tpu.rehearse = watched_rehearse


def _count_loads_as_compiles():
    """Tests count compiles and so run without a cache. Recordings share one, which saves most of their time."""
    stats = torch.tpu.stats

    def without_loads():
        counts = stats()
        return counts | {"compiles": counts["compiles"] + counts["loads"], "loads": 0}

    torch.tpu.stats = without_loads
