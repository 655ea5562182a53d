"""Runs checks in forked workers, so that a crash or a hang costs one entry and is reported."""

import multiprocessing
import multiprocessing.connection
import signal
import warnings
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db

from sweep.checks import CHECKS, FailedCases, Inapplicable, name_of
from sweep.comparison import passed_by
from sweep.exceptions import DENIED
from torchtpu import _C

ENTRIES = {name_of(op): op for op in op_db}
_SECONDS_FOR_AN_ENTRY = 300


@dataclass(frozen=True)
class Job:
    check: str
    dtype: torch.dtype
    name: str
    samples: int
    seed: int


@dataclass
class Outcome:
    job: Job
    failures: dict[str, str] = field(default_factory=dict)  # The message of each case that failed.
    fallbacks: list[str] = field(default_factory=list)
    compared: bool = True  # False if the CPU refused the samples, and then the entry does not count.
    results: int = 0  # Those that a tolerance passed...
    by_second_tolerance: int = 0  # ...and how many of them needed the second.


def run(job):
    if job.name in DENIED:
        return Outcome(job, {"not run": DENIED[job.name]})
    _C.forget_programs()  # Or the sizes of this worker's earlier jobs would decide what is padded.
    passed_by.clear()
    torch.tpu.reset_stats()
    try:
        with warnings.catch_warnings(action="ignore"):
            CHECKS[job.check](ENTRIES[job.name], job.dtype, job.samples, job.seed)
    except Inapplicable:
        return Outcome(job, compared=False)
    except FailedCases as error:
        failures = error.args[0]
    except Exception as error:
        failures = {"fails": f"{type(error).__name__}: {error}"}
    else:
        failures = {}
    try:
        torch.tpu.synchronize()  # A failed entry must not leave its work to the next.
    except Exception as error:
        failures = failures or {"fails": f"{type(error).__name__}: {error}"}
    fallbacks = sorted(torch.tpu.stats()["fallbacks"])
    return Outcome(job, failures, fallbacks, results=passed_by.total(), by_second_tolerance=passed_by["second"])


def _serve(connection):
    torch.set_num_threads(1)
    for job in iter(connection.recv, None):
        signal.alarm(_SECONDS_FOR_AN_ENTRY)
        connection.send(run(job))
        signal.alarm(0)


def run_all(jobs, workers):
    """Yields each job's outcome. This process must not have used the device."""
    waiting = list(reversed(jobs))
    busy = {}

    def start_worker():
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True).start()
        theirs.close()
        return ours

    def assign(connection):
        if waiting:
            busy[connection] = waiting.pop()
        connection.send(busy.get(connection))

    for _ in range(workers):
        assign(start_worker())
    while busy:
        for connection in multiprocessing.connection.wait(list(busy)):
            job = busy.pop(connection)
            try:
                outcome = connection.recv()
            except EOFError:
                outcome, connection = Outcome(job, {"crashes": "crashed or hung"}), start_worker()
            assign(connection)
            yield outcome
