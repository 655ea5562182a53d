"""The sample of the sweep that `test_ops.py` runs."""

import functools
import runpy

from sweep import known, runner

_KNOWN = known.read()


def record(recorder):
    # The other jobs are marked as needing libtpu.
    jobs = [x for x in runpy.run_path(recorder.path_of("test_ops.py"))["jobs"]() if isinstance(x, runner.Job)]
    for platform, target in (("cpu", None), ("tpu", "v5e-1")):
        for job in jobs:
            if recorder.wants(case := f"{platform}/{job.check}/{str(job.dtype).removeprefix('torch.')}/{job.name}"):
                texts, failure = recorder.run(functools.partial(_run, job), target)
                # A view, a fallback or a refused call needs no program. If it gains one, that shows as a new case.
                if texts or failure:
                    recorder.save(case, texts, failure)


def _run(job):
    outcome = runner.run(job)
    outcome.fallbacks = []  # A TPU has more of them than are listed.
    new, _gone = known.differences([outcome], _KNOWN)
    assert not new, outcome.failures
