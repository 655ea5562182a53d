"""Turns a report into tables, and prints those for a terminal."""

from collections.abc import Sequence
from typing import Any

from torchtpu._utils.formatting import align, duration, printable, size

Data = dict[str, Any]  # A report's, which lacks the compiler's figures if it was only recorded.
Table = tuple[str, list[list[str]]]  # A title, and rows under a header.


def memory_name(report: Data) -> str:
    return "HBM" if report["chips"] else "CPU plugin memory (not HBM)"


def summary(reports: Sequence[Data]) -> list[list[str]]:
    """A column for each target."""
    peaks = {
        memory_name(report): f"Peak {memory_name(report)}" + " a chip" * bool(report["chips"]) for report in reports
    }

    def column(report: Data) -> dict[str, str]:
        cells = {"Target": report["target"], "Chips": str(report["chips"] or "-")}
        if "hbm" not in report:
            launches = sum(program["launches"] for program in report["programs"])
            return cells | {"Programs": str(len(report["programs"])), "Launches": str(launches)}
        hbm, step = report["hbm"], report["step"]
        cells |= {
            "Fits": "yes" if report["fits"] else "NO",
            # Each kind of memory has a row of its own, above the parts.
            **dict.fromkeys(peaks.values(), "-"),
            peaks[memory_name(report)]: f"{size(hbm['peak_bytes'])} of {size(hbm['capacity_bytes'])}",
            "  parameters": size(hbm["parameter_bytes"]),
            "  optimizer state": size(hbm["optimizer_state_bytes"]),
            "  activations and the rest": size(hbm["activation_bytes"]),
            "Programs": str(len(report["programs"])),
            "Compile time here": duration(report["compile_seconds"]),
        }
        if step:
            cells["Step time (compiler's estimate)"] = duration(step["estimated_seconds"])
            cells["Utilization (compiler's estimate)"] = f"{step['estimated_utilization']:.0%}"
            cells["Launches a step"] = f"{step['launches']:.3g}"
            cells["Ops without an estimate"] = str(step["uncosted_ops"])
            if links := step["collectives"]:
                cells["Step time with collectives (projection)"] = duration(links["projected_step_seconds"])
                for kind, moved in links["kinds"].items():
                    share = moved["bytes_overlapped"] / max(moved["bytes_sent"], 1)
                    cells[f"Sent a step, {kind}"] = f"{size(moved['bytes_sent'])}, {share:.0%} overlapped"
            if (cost := step["estimated_cost_per_million_samples"]) is not None:
                cells["Cost per million samples (estimate)"] = f"{cost:.4g}"
        return cells

    columns = [column(report) for report in reports]
    names = dict.fromkeys(name for cells in sorted(columns, key=len, reverse=True) for name in cells)
    return [[name, *(cells.get(name, "-") for cells in columns)] for name in names]


def _advice(items: Sequence[Data]) -> list[list[str]]:
    if any(item["estimated_gain_seconds"] is None for item in items):
        return [["Line", "What"], *([item["line"], item["text"]] for item in items)]
    rows = [
        [f"{duration(item['estimated_gain_seconds'])} ({item['estimated_gain_share']:.0%})", item["line"], item["text"]]
        for item in items
    ]
    return [["Estimated gain", "Line", "What"], *rows]


def details(report: Data) -> list[Table]:
    ops = [[f"{op['share']:.1%}", op["op"], op["module"], op["line"]] for op in report.get("costliest_ops", ())]
    kernels = [[item[key] for key in ("op", "kernel", "core", "line")] for item in report.get("kernels", ())]
    tables = [
        (f"Kernels on {report['target']}", [["Op", "Kernel", "Core", "Line"], *kernels]),
        (f"Costliest ops on {report['target']}", [["Share", "Op", "Module", "Line"], *ops]),
        (f"Advice for {report['target'] if report['chips'] else 'any TPU'}", _advice(report["advice"])),
    ]
    return [(title, rows) for title, rows in tables if len(rows) > 1]


def remarks(reports: Sequence[Data]) -> list[str]:
    lines = [note for report in reports for note in report["notes"]]
    steps = [report["step"] for report in reports if report.get("step")]
    lines += [step["not_covered"] for step in steps]
    lines += [step["collectives"]["method"] for step in steps if step["collectives"]]
    lines += [f"A placeholder was read at {line}" for line in reports[0]["placeholder_reads"]]
    lines += [f"Not written, since it could hold placeholders: {path}" for path in reports[0]["files_not_written"]]
    return list(dict.fromkeys(lines))


def render(reports: Sequence[Data]) -> str:
    tables = [f"{title}\n{align(rows)}" for report in reports for title, rows in details(report)]
    return "\n\n".join(filter(None, [align(summary(reports)), *tables, "\n".join(map(printable, remarks(reports)))]))
