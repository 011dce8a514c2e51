"""Showing tasks and items to a person. Users' text is never read as markup or as terminal control codes."""

import atexit
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fanout_core import files
from fanout_core.api import Fanout, Task
from fanout_core.api.results import exporting
from fanout_core.api.script.console import counts as counts
from fanout_core.api.script.console import plain as plain
from fanout_core.api.script.console import say as say
from fanout_core.api.script.console import stderr as stderr
from fanout_core.model import money
from fanout_core.model.encoding import dumps
from fanout_core.model.states import ItemState, TaskState
from fanout_core.model.values import Event, FailedRun, TaskStatus

stdout = Console(markup=False, highlight=False, emoji=False)

_FAILURES_SHOWN = 10
_RESULTS_SHOWN = 20


def reserve_stdout() -> None:
    """From now on only `show` and `stdout` reach standard output. Whatever else is printed goes to standard error."""
    if sys.stdout is None or sys.stderr is None:  # The command was started with one closed.
        return
    stdout.file = kept = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    @atexit.register
    def close() -> None:
        with suppress(BrokenPipeError):
            kept.close()


def show(text: str) -> None:
    """A line of the command's result."""
    print(text, file=stdout.file, flush=True)


def print_event(event: Event) -> None:
    """A log line or a gap in the log, on standard output. Other events show in the progress."""
    data = event.data
    if event.kind == "reset":
        text = "(some lines are no longer kept)"
    elif event.kind == "log":
        subject = data["actor"] if data["key"] is None else data["key"]
        what = data["message"] if data["type"] == "log" else ": ".join(filter(None, (data["type"], data["message"])))
        text = " ".join([f"[{subject}] {what}", *(f"{name}={dumps(value)}" for name, value in data["fields"].items())])
    else:
        return
    line = f"{event.at.astimezone():%H:%M:%S} {text}"
    if stdout.is_terminal and stderr.is_terminal:
        # Only the console that draws the progress bar can print above it.
        say(line, {"warning": "yellow", "error": "red"}.get(data.get("level", "")))
    else:
        show(plain(line))


def show_failed_run(run: FailedRun) -> None:
    what = "Attempt" if run.of == "item" else f"The {run.of}'s attempt"
    where = f" on {run.worker}" if run.worker else ""
    show("\n" + plain(f"{what} {run.attempt} failed at {run.at.astimezone():%Y-%m-%d %H:%M:%S}{where}: {run.error}"))
    for line in (run.traceback or "").splitlines():
        show(f"  {plain(line)}")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], optional: Sequence[str] = ()) -> None:
    """On a terminal the last column is cut to fit. Elsewhere nothing is. An `optional` column is left out if empty."""
    cells = [[plain("" if cell is None else cell) for cell in row] for row in rows]
    kept = [n for n, header in enumerate(headers) if header not in optional or any(row[n] for row in cells)]
    headers, cells = [headers[n] for n in kept], [[row[n] for n in kept] for row in cells]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, expand=stdout.is_terminal)
    for header in headers:
        table.add_column(header, no_wrap=True, ratio=1 if header == headers[-1] else None)
    for row in cells:
        table.add_row(*map(Text, row))
    if stdout.is_terminal:
        stdout.print(table)
    else:
        with (wide := Console(width=100_000)).capture() as captured:
            wide.print(table)
        show("\n".join(line.rstrip() for line in captured.get().splitlines()))


def report_end(task: Task, status: TaskStatus) -> int:
    """Say how a task ended, and return the exit status for that."""
    unsuccessful = status.failed + status.cancelled
    good = status.state is TaskState.COMPLETED and status.finish_error is None
    reason = f": {status.error}" if status.error else ""
    say(f"Task {task.id} {status.state}{reason} ({counts(status)})", "green" if good and not unsuccessful else "yellow")
    report_details(task, status)
    return 3 if unsuccessful else 0 if good else 1


def report_details(task: Task, status: TaskStatus) -> None:
    """Say what it has spent, what has failed, and its result."""
    if status.spent:
        say(money.summary(status.spent, {} if status.closed_at else status.projected, status.projected_with_economy))
    for item in islice(task.items(ItemState.FAILED), _FAILURES_SHOWN):
        say(f"  failed: {item.key}: {item.error:.300}")
    if status.failed > _FAILURES_SHOWN:
        say(f"  and {status.failed - _FAILURES_SHOWN:,} more: fanout results {task.id} --state failed")
    if status.finish_error:
        subject = "" if status.finish_error.startswith("on_item ") else "on_finish failed: "
        say(subject + status.finish_error, "yellow")
    elif status.result is not None:
        say(f"Result: {dumps(status.result):.2000}")


def print_first_results(task: Task, total: int, state: str | None = None) -> None:
    shown = islice(task.items(state), _RESULTS_SHOWN)
    rows = [(f"{item.key:.48}", item.state, f"{item.error or dumps(item.result):.100}") for item in shown]
    if rows:
        print_table(["key", "state", "result or error"], rows)
    if total > _RESULTS_SHOWN:
        say(f"These are the first {_RESULTS_SHOWN}. For all of them: fanout results {task.id} --out results.jsonl")


def write_results(app: Fanout, task: Task, out: str | None, state: str | None = None) -> None:
    """To a file, or as JSON Lines to standard output."""
    records, layout = task.items(state), exporting.layout_of(app.backend, task.status(), state)
    for warning in files.write_results(lambda: records, out or "-", stdout=stdout.file.fileno(), layout=layout):
        say(f"warning: {warning}", "yellow")
