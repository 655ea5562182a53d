"""Records the StableHLO that a tree emits, and compares two recordings."""

import argparse
import sys
from pathlib import Path

from emitted import recording, runner

NAMES = "only the cases whose names start so, such as workloads/cpu/mlp or '*/tpu'"

parser = argparse.ArgumentParser("python -m emitted", description=__doc__)
commands = parser.add_subparsers(dest="command", required=True)
record = commands.add_parser("record", help="record a tree's programs")
record.add_argument("out", type=Path, help="a new folder, or an earlier recording to replace")
record.add_argument("names", nargs="*", help=NAMES)
record.add_argument("--tree", type=Path, help="another checkout, built in a .venv of its own (default: this one)")
record.add_argument("--cache", type=Path, default=runner.ROOT / "build/emitted/cache", help="for compiled programs")
compare = commands.add_parser("compare", help="tell what differs between two recordings")
compare.add_argument("before", type=Path)
compare.add_argument("after", type=Path)
compare.add_argument("names", nargs="*", help=NAMES)
options = parser.parse_args()

try:
    if options.command == "record":
        cases = runner.record(options.out, options.names, options.tree, options.cache)
        findings = list(recording.faults(cases, options.names))
    else:
        findings = list(recording.differences(options.before, options.after, options.names))
        cases = recording.read(options.after, options.names)
except (FileExistsError, FileNotFoundError) as error:
    parser.error(str(error))
print(*findings, f"{recording.summary(cases)}, {len(findings)} findings", sep="\n")
sys.exit(bool(findings))
