"""The sweep's results as Markdown."""

from collections import defaultdict

from sweep.known import NO_REASON, findings, short


def _table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _grouped(outcomes, key):
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.job)].append(outcome)
    return groups


def summary(outcomes):
    def row(part, group):
        right = [o for o in group if not o.failures]
        shares = (f"{n} ({n / len(group):.1%})" for n in (len(right), sum(not o.fallbacks for o in right)))
        second = f"{sum(o.by_second_tolerance for o in group)} of {sum(o.results for o in group)}"
        return *part, len(group), *shares, second, sum("crashes" in o.failures for o in group)

    groups = _grouped(outcomes, lambda job: (job.check, short(job.dtype)))
    header = (
        "Check",
        "dtype",
        "Entries",
        "Right",
        "Right with no fallback",
        "Results that needed the second tolerance",
        "Crashes",
    )
    return _table(header, [row(*item) for item in groups.items()])


def fallbacks(outcomes):
    entries = defaultdict(set)
    for outcome in outcomes:
        for op in outcome.fallbacks:
            entries[op].add(outcome.job.name)
    return _table(("Op", "Reached from"), [(f"`{op}`", ", ".join(sorted(entries[op]))) for op in sorted(entries)])


def differences(outcomes, reasons):
    groups = defaultdict(list)
    for outcome in outcomes:
        for finding in findings(outcome):
            if finding.what in outcome.failures:
                groups[reasons.get(finding, NO_REASON)].append(finding)

    def listed(group, field):
        return ", ".join(sorted({getattr(finding, field) for finding in group}))

    rows = [(listed(group, "name"), listed(group, "check"), reason) for reason, group in groups.items()]
    return _table(("Entries", "Checks", "Why"), sorted(rows))


def page(outcomes, samples, seed, reasons):
    return f"""# Op coverage

The sweep writes this page. Each row covers every entry of PyTorch's OpInfo database that the CPU supports there, on
XLA's CPU plugin, with up to {samples} samples an entry (seed {seed}), every second one non-contiguous; `large`
covers the reductions and products. An entry is right if all its samples are; one that is not run counts as wrong.
[Testing](testing.md#the-sweep) describes the checks and tolerances. The check `v5e` has rows only if
[libtpu](testing.md#what-needs-libtpu) was installed.

{summary(outcomes)}

## What runs on the CPU

{fallbacks(outcomes)}

## What differs from the CPU

{differences(outcomes, reasons)}
"""
