"""One bar for each speed that has a target and a peer."""

import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks import page
from benchmarks.harness import Row
from benchmarks.results import Results

MET, MISSED = "#2b7bba", "#e0782d"
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)


def draw(results: Results, path: Path) -> None:
    lines: list[str | Row] = []
    for suite in page.suites():
        if rows := [row for row in results.rows(suite) if _has_peer(row)]:
            lines += [page.section(suite)[0], *rows]
    figure = Figure(figsize=(11, 1 + 0.21 * len(lines)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    for place, row in enumerate(lines):
        if isinstance(row, Row):
            _bar(axes, place, row)
    axes.set_yticks(range(len(lines)), [_label(line) for line in lines], fontsize=8)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        label.set_fontweight("normal" if isinstance(line, Row) else "bold")
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set(xlim=(0.25, 128), ylim=(len(lines), -1), xlabel="Our speed over the peer's")
    axes.tick_params(which="both", length=0, labeltop=True)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.grid(axis="x", alpha=0.2)
    key = [Patch(color=MET, label="target met"), Patch(color=MISSED, label="target missed")]
    key.append(Line2D([], [], color="black", marker="|", linestyle="", label="target"))
    axes.legend(handles=key, loc="upper right", fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "aiocache"}):
        figure.savefig(path, metadata={"Date": None})


def _has_peer(row: Row) -> bool:
    return row.wanted is not None and not row.against.startswith(("itself", "our "))


def _bar(axes, place: int, row: Row) -> None:
    axes.barh(place, row.speed - 1, left=1, height=0.7, color=MET if row.met else MISSED)
    axes.plot(row.wanted, place, "k|", markersize=10)
    end = max(row.speed, row.wanted, 1) * 1.06
    axes.text(end, place, f"{row.speed:.2f}x", va="center", fontsize=7)


def _label(line: str | Row) -> str:
    if isinstance(line, str):
        return line
    parts = ((line.case, 62), (line.against, 36))
    return " / ".join(textwrap.shorten(t.replace("`", ""), n, placeholder="…") for t, n in parts)
