"""The sweep's results as Markdown."""

from collections import defaultdict


def short(dtype):
    return str(dtype).removeprefix("torch.")


def _table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _grouped(outcomes, key):
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.job)].append(outcome)
    return groups


def summary(outcomes):
    def row(part, group):
        right = [o for o in group if not o.failure]
        shares = (f"{n} ({n / len(group):.1%})" for n in (len(right), sum(not o.fallbacks for o in right)))
        return *part, len(group), *shares, sum(o.failure.startswith("crashed") for o in group)

    groups = _grouped(outcomes, lambda job: (job.check, short(job.dtype)))
    header = "Check", "dtype", "Entries", "Right", "Right with no fallback", "Crashes"
    return _table(header, [row(*item) for item in groups.items()])


def fallbacks(outcomes):
    entries = defaultdict(set)
    for outcome in outcomes:
        for op in outcome.fallbacks:
            entries[op].add(outcome.job.name)
    return _table(("Op", "Reached from"), [(f"`{op}`", ", ".join(sorted(entries[op]))) for op in sorted(entries)])


def differences(outcomes):
    def row(name, group):
        where = ", ".join(sorted({f"{o.job.check} ({short(o.job.dtype)})" for o in group}))
        return name, where, group[0].failure.removeprefix("AssertionError: ").splitlines()[0][:100].replace("|", "/")

    groups = _grouped([o for o in outcomes if o.failure], lambda job: job.name)
    return _table(("Entry", "Failed checks", "First failure"), [row(name, groups[name]) for name in sorted(groups)])


def page(outcomes, samples, seed):
    return f"""# Op coverage

The sweep writes this page. Each row covers every entry of PyTorch's OpInfo database that the CPU supports there, on
XLA's CPU plugin, with up to {samples} samples an entry (seed {seed}), every second one non-contiguous. An entry is
right if all its samples are; one that is not run counts as wrong. [Testing](testing.md) describes the
checks and tolerances. The check `v5e` has rows only if [libtpu](testing.md#what-needs-libtpu) was installed.

{summary(outcomes)}

## What runs on the CPU

{fallbacks(outcomes)}

## What differs from the CPU

{differences(outcomes)}
"""
