"""Reports as rows of words, and those as tables for a terminal."""

from collections.abc import Sequence
from typing import Any

Data = dict[str, Any]
Table = tuple[str, list[list[str]]]  # A title, and rows under a header.


def size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def summary(reports: Sequence[Data]) -> list[list[str]]:
    """A column for each target."""

    def column(report: Data) -> dict[str, str]:
        hbm, step = report["hbm"], report["step"]
        cells = {
            "Target": report["target"],
            "Chips": str(report["chips"]),
            "Fits": "yes" if report["fits"] else "NO",
            "Peak HBM a chip": f"{size(hbm['peak_bytes'])} of {size(hbm['capacity_bytes'])}",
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
            if (cost := step["estimated_cost_per_million_samples"]) is not None:
                cells["Cost per million samples (estimate)"] = f"{cost:.4g}"
        return cells

    columns = [column(report) for report in reports]
    return [[name, *(cells.get(name, "-") for cells in columns)] for name in max(columns, key=len)]


def details(report: Data) -> list[Table]:
    ops = [[f"{op['share']:.1%}", op["op"], op["module"], op["line"]] for op in report["costliest_ops"]]
    advice = [
        [f"{duration(item['estimated_gain_seconds'])} ({item['estimated_gain_share']:.0%})", item["line"], item["text"]]
        for item in report["advice"]
    ]
    tables = [
        (f"Costliest ops on {report['target']}", [["Share", "Op", "Module", "Line"], *ops]),
        (f"Advice for {report['target']}", [["Estimated gain", "Line", "What"], *advice]),
    ]
    return [(title, rows) for title, rows in tables if len(rows) > 1]


def remarks(reports: Sequence[Data]) -> list[str]:
    lines = [note for report in reports for note in report["notes"]]
    lines += [report["step"]["not_covered"] for report in reports if report["step"]]
    lines += [f"A placeholder was read at {line}" for line in reports[0]["placeholder_reads"]]
    lines += [f"Not written, since it could hold placeholders: {path}" for path in reports[0]["files_not_written"]]
    return list(dict.fromkeys(lines))


def _printable(cell: str) -> str:
    """A name from the user's code must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in cell)


def _align(rows: list[list[str]]) -> str:
    rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def render(reports: Sequence[Data]) -> str:
    tables = [f"{title}\n{_align(rows)}" for report in reports for title, rows in details(report)]
    return "\n\n".join(filter(None, [_align(summary(reports)), *tables, "\n".join(map(_printable, remarks(reports)))]))
