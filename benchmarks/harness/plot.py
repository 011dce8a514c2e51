"""Draws the comparisons in a results file: `python -m benchmarks.harness.plot RESULTS PICTURE`."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.harness.systems import SYSTEMS

SUITES = ("throughput", "many-tasks", "latency")
COLOURS = {"fanout": "#0b6bcb", "peer": "#6b7280", "reference": "#cbd0d8"}
LEGEND = {"fanout": "Fanout", "peer": "peer", "reference": "reference"}


def draw_panel(axes: Any, measure: str, figures: list[dict[str, Any]]) -> None:
    """Draw a bar for each median, best first, with a line from the least sample to the most."""
    unit = figures[0]["unit"]
    lower_wins = unit == "ms"
    figures = sorted(figures, key=lambda figure: figure["median"], reverse=lower_wins)
    for row, figure in enumerate(figures):
        value, least, most = figure["median"], min(figure["samples"]), max(figure["samples"])
        axes.barh(row, value, height=0.7, color=COLOURS[SYSTEMS[figure["subject"].split(",")[0]].kind])
        axes.hlines(row, least, most, color="black", linewidth=0.8)
        label = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
        axes.annotate(label, (most, row), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(figures)), [figure["subject"] for figure in figures])
    axes.set_title(measure, loc="left", fontweight="bold")
    axes.set_xlabel(f"{unit} ({'lower' if lower_wins else 'higher'} is better)")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: dict[str, Any], picture: Path) -> None:
    """Draw a panel for each measure that compares systems."""
    panels = defaultdict(list)
    for suite in SUITES:
        for figure in results.get(suite, {}).get("figures", []):
            if figure["unit"] != "x":
                panels[figure["measure"]].append(figure)
    if not panels:
        return
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "fanout"})
    columns, rows = min(2, len(panels)), (len(panels) + 1) // 2
    canvas = Figure(figsize=(5.5 * columns, 3.3 * rows), layout="constrained")
    for place, (measure, figures) in enumerate(panels.items(), start=1):
        draw_panel(canvas.add_subplot(rows, columns, place), measure, figures)
    keys = [Patch(color=COLOURS[kind], label=label) for kind, label in LEGEND.items()]
    canvas.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(picture, dpi=150, metadata={"Date": None})
    print(f"Plot: {picture}")


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
