"""A recording's files, and what differs between two recordings.

A folder has `cases.json`, and each distinct text as `programs/HASH.mlir`. The list is written last, so a recording that
was interrupted cannot pass for a whole one.
"""

import dataclasses
import difflib
import fnmatch
import hashlib
import itertools
import json
import re
from collections import Counter
from pathlib import Path

_LINES_OF_A_DIFF = 16
_WIDTH_OF_A_DIFF = 240


@dataclasses.dataclass
class Case:
    programs: list[str]  # Their hashes.
    failure: str = ""


def matches(name, patterns):
    """A pattern is the start of a name, and may hold `*`. Without patterns, all names match."""
    return not patterns or any(fnmatch.fnmatchcase(name, pattern.replace("[", "[[]") + "*") for pattern in patterns)


def save_programs(folder, texts):
    by_hash = {hashlib.sha256(text.encode()).hexdigest()[:16]: text for text in texts}
    Path(folder, "programs").mkdir(parents=True, exist_ok=True)
    for name, text in by_hash.items():
        _path_of(folder, name).write_text(text)
    return sorted(by_hash)


def write(folder, cases):
    listed = {name: dataclasses.asdict(case) for name, case in sorted(cases.items())}
    Path(folder, "cases.json").write_text(json.dumps(listed, indent=1) + "\n")


def read(folder, patterns=()):
    listed = json.loads(Path(folder, "cases.json").read_text())
    # A suite that did not finish is listed under its bare name, and may lack any case.
    return {name: Case(**case) for name, case in listed.items() if "/" not in name or matches(name, patterns)}


def summary(cases):
    return f"{len(cases)} cases, {len({name for case in cases.values() for name in case.programs})} programs"


def faults(cases, patterns=()):
    """Two recordings that lack the same programs are equal, and prove nothing."""
    for pattern in patterns or [""]:
        if not any(matches(name, [pattern]) for name in cases):
            yield f"EMPTY    no case matches {pattern}*"
    for name, case in cases.items():
        if case.failure:
            yield f"FAILED   {name}\n{_indented(case.failure.splitlines()[-_LINES_OF_A_DIFF:])}"
        elif not case.programs:
            yield f"EMPTY    {name}"


def differences(before, after, patterns=()):
    """Yields a paragraph for each fault of either recording, and for each case that differs."""
    old, new = read(before, patterns), read(after, patterns)
    for folder, cases in ((before, old), (after, new)):
        yield from (f"{fault}\n  in {folder}" for fault in faults(cases, patterns))
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            yield f"{'GONE' if name in old else 'NEW':8} {name}"
        elif old[name].programs != new[name].programs:
            gone = [_path_of(before, x) for x in old[name].programs if x not in new[name].programs]
            come = [_path_of(after, x) for x in new[name].programs if x not in old[name].programs]
            yield f"DIFFERS  {name}\n{_indented(_describe(gone, come))}"


def _path_of(folder, name):
    return Path(folder, "programs", f"{name}.mlir")


def _indented(lines):
    return "\n".join(f"  {line}" for line in lines)


def _describe(gone, come):
    """Pairs the programs that are most alike, and shows how the nearest pair differs."""
    # One more op renumbers every later value, which would hide it in a diff of all the rest.
    lines = {path: re.sub(r"%\w+", "%", path.read_text()).splitlines() for path in (*gone, *come)}
    counts = {path: Counter(each) for path, each in lines.items()}

    def likeness(pair):
        a, b = (counts[path] for path in pair)
        return (a & b).total() / (a | b).total()

    pairs, paired = [], set()
    for pair in sorted(itertools.product(gone, come), key=likeness, reverse=True):
        if paired.isdisjoint(pair):
            pairs.append(pair)
            paired.update(pair)
    yield from (f"changed {a} -> {b}" for a, b in pairs)
    yield from (f"gone    {path}" for path in gone if path not in paired)
    yield from (f"new     {path}" for path in come if path not in paired)
    if pairs:
        a, b = (lines[path] for path in pairs[0])
        if a == b:  # Only the wiring differs.
            a, b = (path.read_text().splitlines() for path in pairs[0])
        diff = itertools.islice(difflib.unified_diff(a, b, n=1, lineterm=""), 2, 2 + _LINES_OF_A_DIFF)
        yield from (line[:_WIDTH_OF_A_DIFF] for line in diff)
