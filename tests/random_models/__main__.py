import argparse
import sys
import warnings
from collections import Counter

import environment  # noqa: F401

from random_models.ways import WAYS, check

parser = argparse.ArgumentParser(prog="python -m random_models", description="Checks random models against the CPU.")
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int)
parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
options = parser.parse_args()

warnings.filterwarnings("ignore", "a loop keeps compiling")
verdicts, failures = Counter(), 0
for seed in range(options.first, options.first + options.count):
    try:
        verdicts += check(seed, options.ways)
    except AssertionError as fault:
        failures += 1
        print(fault, flush=True)
print(f"{failures} of {options.count} models failed. Results of the others: {dict(verdicts)}")
sys.exit(bool(failures))
