"""The whole sweep: `python -m sweep --help`, from the tests folder."""

import argparse
import os
import re
import sys
from pathlib import Path

import environment  # noqa: F401
import torch
from chipless import HAS_LIBTPU, NO_LIBTPU

from sweep import known, report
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
    "extremes:float32,bfloat16",
    "extreme_gradients:float32",
    "large:float32,bfloat16,float16",
]


def main():
    parser = argparse.ArgumentParser(description="Compares the device with the CPU on PyTorch's OpInfo database.")
    parser.add_argument("parts", nargs="*", default=EVERYTHING, help=f"CHECK:DTYPE,... with a check of {list(CHECKS)}")
    parser.add_argument("--ops", default="", help="a regular expression for the entries' names")
    parser.add_argument("--samples", type=int, default=known.SAMPLES, help="the most samples of an entry")
    parser.add_argument("--seed", type=int, default=known.SEED)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--page", type=Path, help="write the results to this Markdown file")
    parser.add_argument("--known", type=Path, default=known.PATH, help="the list of known failures and fallbacks")
    parser.add_argument("--accept", action="store_true", help="bring that list in line with this run")
    options = parser.parse_args()
    if options.accept and (options.samples, options.seed) != (known.SAMPLES, known.SEED):
        parser.error("--accept needs the default samples and seed")

    jobs = [
        Job(check, getattr(torch, dtype), name, options.samples, options.seed)
        for check, dtype in known.parse_parts(options.parts)
        for name, op in ENTRIES.items()
        if re.search(options.ops, name) and applies(check, op, getattr(torch, dtype))
    ]
    if not jobs:
        parser.error("no entry matches")
    runnable = [job for job in jobs if HAS_LIBTPU or job.check != "v5e"]
    reasons = known.read(options.known)
    outcomes = []
    for outcome in run_all(runnable, options.workers):
        outcomes.append(outcome)
        for finding in known.differences([outcome], reasons)[0]:
            message = " ".join(outcome.failures.get(finding.what, "falls back").split())
            print(f"{finding}: {message[:700]}", flush=True)

    compared = [outcome for outcome in outcomes if outcome.compared]
    print(report.summary(compared), report.fallbacks(compared), sep="\n\n")
    print(f"\n{len(outcomes) - len(compared)} not counted: the CPU refused every sample, or none suits the check")
    if skipped := len(jobs) - len(runnable):
        print(f"{skipped} skipped: {NO_LIBTPU}")
    if options.page:
        options.page.write_text(report.page(compared, options.samples, options.seed, reasons))

    new, gone = known.differences(outcomes, reasons)
    if options.accept:
        known.write(known.accepted(reasons, new, gone), options.known)
    for title, changed in (("NEW", new), ("GONE", gone)):
        print("".join(f"{title}{line}" for line in known.lines(changed)), end="")
    print(f"{len(new)} new and {len(gone)} gone, against {options.known.name}{', now rewritten' * options.accept}")
    return 1 if new or gone else 0


sys.exit(main())
