"""The whole sweep: `python -m sweep --help`, from the tests folder."""

import argparse
import os
import re
from pathlib import Path

import environment  # noqa: F401
import torch
from chipless import HAS_LIBTPU, NO_LIBTPU

from sweep import report
from sweep.checks import CHECKS, applies
from sweep.runner import ENTRIES, Job, run_all

EVERYTHING = [
    "values:float32,bfloat16,float16,float64,int64,int32,uint8,bool,complex64",
    "tpu_values:float32,bfloat16,int64",
    "v5e:float32,bfloat16,int64",
    "gradients:float32",
    "compiled:float32",
    "symbolic:float32",
    "strides:float32",
    "forms:float32",
    "errors:float32",
]


def main():
    parser = argparse.ArgumentParser(description="Compares the device with the CPU on PyTorch's OpInfo database.")
    parser.add_argument("parts", nargs="*", default=EVERYTHING, help=f"CHECK:DTYPE,... with a check of {list(CHECKS)}")
    parser.add_argument("--ops", default="", help="a regular expression for the entries' names")
    parser.add_argument("--samples", type=int, default=2, help="the most samples of an entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--page", type=Path, help="write the results to this Markdown file")
    options = parser.parse_args()

    jobs = [
        Job(check, getattr(torch, dtype), name, options.samples, options.seed)
        for check, _, dtypes in (part.partition(":") for part in options.parts)
        for dtype in dtypes.split(",")
        for name, op in ENTRIES.items()
        if re.search(options.ops, name) and applies(check, op, getattr(torch, dtype))
    ]
    runnable = [job for job in jobs if HAS_LIBTPU or job.check != "v5e"]
    outcomes = []
    for outcome in run_all(runnable, options.workers):
        if outcome.compared:
            outcomes.append(outcome)
        else:
            print("the CPU refused every sample:", outcome.job.check, outcome.job.name, flush=True)
        if outcome.failure:
            job = outcome.job
            print(
                f"FAILED {job.check} {report.short(job.dtype)} {job.name}: {' '.join(outcome.failure.split())[:700]}",
                flush=True,
            )
    print(report.summary(outcomes), report.fallbacks(outcomes), sep="\n\n")
    if options.page:
        options.page.write_text(report.page(outcomes, options.samples, options.seed))
    if skipped := len(jobs) - len(runnable):
        print(f"\n{skipped} skipped: {NO_LIBTPU}")


main()
