"""Reports as one HTML page that needs no script and no other file."""

from collections.abc import Sequence
from html import escape

from torchtpu._rehearsal import text
from torchtpu._rehearsal.text import Data
from torchtpu._utils.formatting import size as size_of

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin-bottom: 1rem }
th, td { padding: .25rem .75rem; text-align: left; border-bottom: 1px solid #8884; vertical-align: top }
td { white-space: pre-wrap; overflow-wrap: anywhere }
td:first-child { white-space: pre }
li { overflow-wrap: anywhere }
svg { width: 100%; font-size: 13px }
svg text { fill: currentColor }
"""
_WIDTH, _HEIGHT, _LEFT, _TOP = 800, 200, 90, 40
_MOST_BARS = 120
_PARTS = (("parameters", "#3b78c3"), ("optimizer state", "#e09a2b"), ("activations and the rest", "#4fa876"))


def _table(rows: list[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + row(rows[0], "th") + "".join(row(cells, "td") for cells in rows[1:]) + "</table>"


def _plot(report: Data) -> str:
    """A stacked bar for each launch, or for the greatest of each few."""
    hbm, timeline = report["hbm"], report["hbm"]["at_each_launch"]
    group = -(-len(timeline) // _MOST_BARS)
    peaks = [max(timeline[i : i + group]) for i in range(0, len(timeline), group)]
    # A small model would be a flat line under the chip's capacity.
    top = max(hbm["peak_bytes"], hbm["capacity_bytes"] if 10 * hbm["peak_bytes"] > hbm["capacity_bytes"] else 1)
    step, bottom = _WIDTH / len(peaks), _TOP + _HEIGHT

    def height(size: int) -> float:
        return bottom - _HEIGHT * size / top

    shapes = []
    for i, peak in enumerate(peaks):
        state_end = hbm["parameter_bytes"] + hbm["optimizer_state_bytes"]
        edges = [0, min(hbm["parameter_bytes"], peak), min(state_end, peak), peak]
        for (name, color), low, high in zip(_PARTS, edges, edges[1:], strict=False):
            place = f'x="{_LEFT + i * step:.1f}" y="{height(high):.1f}"'
            extent = f'width="{step * 0.85:.1f}" height="{height(low) - height(high):.1f}"'
            shapes.append(f'<rect {place} {extent} fill="{color}"><title>{name}: {size_of(high - low)}</title></rect>')
    for i, (name, color) in enumerate(_PARTS):
        shapes.append(f'<rect x="{_LEFT + 150 * i}" y="4" width="12" height="12" fill="{color}"/>')
        shapes.append(f'<text x="{_LEFT + 150 * i + 18}" y="15">{name}</text>')
    for size in (0, top // 2, top):
        shapes.append(f'<text x="{_LEFT - 8}" y="{height(size) + 4:.1f}" text-anchor="end">{size_of(size)}</text>')
    if hbm["capacity_bytes"] <= top:
        y = height(hbm["capacity_bytes"])
        shapes.append(f'<path d="M{_LEFT} {y:.1f}h{_WIDTH}" stroke="#d33" stroke-width="2" stroke-dasharray="6 4"/>')
        shapes.append(f'<text x="{_LEFT + _WIDTH}" y="{y - 6:.1f}" text-anchor="end">capacity</text>')
    shapes.append(f'<text x="{_LEFT}" y="{bottom + 20}">launch 1</text>')
    shapes.append(f'<text x="{_LEFT + _WIDTH}" y="{bottom + 20}" text-anchor="end">launch {len(timeline)}</text>')
    memory = text.memory_name(report)
    frame = f'viewBox="0 0 {_LEFT + _WIDTH + 4} {bottom + 28}" role="img" aria-label="{memory} at each launch"'
    return f"<h2>{memory} on {escape(report['target'])}</h2><svg {frame}>{''.join(shapes)}</svg>"


def render(reports: Sequence[Data], script: str) -> str:
    title = escape(f"Rehearsal of {script}")
    parts = [f"<h1>{title}</h1>", _table(text.summary(reports))]
    parts.append("<ul>" + "".join(f"<li>{escape(line)}</li>" for line in text.remarks(reports)) + "</ul>")
    for report in reports:
        parts += [_plot(report)] if report["hbm"]["at_each_launch"] else []
        parts += [f"<h2>{escape(name)}</h2>{_table(rows)}" for name, rows in text.details(report)]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"
