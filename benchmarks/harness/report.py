"""Saves, prints and plots the suites' records."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import ROOT, interpreter
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure
from benchmarks.harness.servers import SETTINGS, execute
from benchmarks.harness.systems import SYSTEMS, Environment

Record = dict[str, Any]

_PLOTTING = Environment("plot", ("matplotlib==3.11.2",))
# Off a terminal Rich assumes 80 columns, which would fold most rows.
_PIPED_WIDTH = 160


def record(bench: Bench, figures: list[Figure]) -> Record:
    """Put a suite's figures with all that is needed to judge them, since one file may hold several runs."""
    environments = {name: SYSTEMS[name].environment for name in bench.systems}
    return {
        "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "scale": bench.scale,
        "repeats": bench.repeats,
        "machine": {
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
            "architecture": platform.machine(),
            "python": platform.python_version(),
        },
        "postgres": {"version": execute(bench.postgres.url, "SHOW server_version")[0][0], **SETTINGS},
        "packages": {name: environment.packages for name, environment in environments.items() if environment},
        "figures": [figure.record() for figure in figures],
    }


def load(path: Path) -> dict[str, Record]:
    """Return the saved record of each suite, by name."""
    try:
        return dict(json.loads(path.read_text())) if path.exists() else {}
    except ValueError as error:
        raise BenchmarkError(f"{path} is not a results file: {error}") from error


def save(path: Path, suite: str, new: Record) -> None:
    """Replace one suite's record, and keep the others."""
    text = json.dumps(load(path) | {suite: new}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def show(suite: str, saved: Record) -> None:
    """Print a suite's table. `ratio` divides the first row of a measure, which is Fanout's, by each of the others."""
    numbers = (Column(name, justify="right") for name in ("median", "least to most", "n", "ratio"))
    title = suite if saved["scale"] == 1 else f"{suite} at scale {saved['scale']:g}: not comparable with the targets"
    table = Table("measure", "of", *numbers, "target", "met", title=title, box=box.SIMPLE_HEAD)
    firsts: dict[str, Record] = {}
    for figure in saved["figures"]:
        first = firsts.setdefault(figure["measure"], figure)
        samples = figure["samples"]
        table.add_row(
            figure["measure"] if figure is first else "",
            figure["subject"],
            f"{_number(figure['median'])} {figure['unit']}",
            f"{_number(min(samples))} to {_number(max(samples))}" if len(samples) > 1 else "",
            str(len(samples)),
            f"{first['median'] / figure['median']:.2f}" if figure is not first and figure["median"] else "",
            figure["target"],
            {True: "[green]yes", False: "[bold red]NO", None: ""}[figure["met"]],
        )
    Console(width=None if Console().is_terminal else _PIPED_WIDTH).print(table)


def plot(results: Path, picture: Path) -> None:
    """Draw the saved comparisons, in an environment that has Matplotlib."""
    command = [interpreter(_PLOTTING), "-m", "benchmarks.harness.plot", str(results.resolve()), str(picture.resolve())]
    if subprocess.run(command, cwd=ROOT).returncode:
        raise BenchmarkError(f"could not draw {picture}")
