"""A task's progress: a live bar on a terminal or in a notebook, and plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, TextColumn

from fanout_core.api.script import notebook
from fanout_core.api.script.console import counts, plain, say, stderr
from fanout_core.model import money
from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.model.values import TaskStatus, Waiting

if TYPE_CHECKING:
    from fanout_core.api.task import Task

_REFRESH = 0.2
_LINE_EVERY = 2.0
_RATE_OVER = 30.0  # Seconds of history behind the rate and the time left.
_EXPLAIN_AFTER = 5.0  # Seconds without progress. Workers that are just starting take less.


def follow(
    task: "Task",
    give_up: Callable[[TaskStatus], bool] = lambda _: False,
    also: Callable[[], None] = lambda: None,
) -> TaskStatus:
    """Show progress until the task is done or `give_up` says so, and return its last status.

    `also` is called before each refresh.
    """
    status = task.status()
    history: deque[tuple[float, int]] = deque()
    said: tuple[object, ...] = (status.state, status.settled, None)
    said_at = time.monotonic()
    why: Waiting | None = None
    warn = True
    with _bar(status) as draw:
        while True:
            with suppress(DatabaseUnavailable):
                also()
                why = None if status.done else _stalled(task)
            if warn and (warning := budget_warning(status)):
                say(f"warning: {warning}", "yellow")
                warn = False
            now = time.monotonic()
            # Time spent starting up or listing says nothing about the rate.
            while history and (now - history[0][0] > _RATE_OVER or not status.settled):
                history.popleft()
            history.append((now, status.settled))
            line = _describe(status, (status.settled - history[0][1]) / (now - history[0][0] or 1))
            if why is not None:
                line = f"{_describe(status, 0)}; {plain(why.message):.300}"
            if draw:
                draw(status, line)
            news = (status.state, status.settled, why and (why.reason, why.held))
            if not draw and (status.done or (news != said and now - said_at > _LINE_EVERY)):
                said, said_at = news, now
                say(f"{status.job}: {line}")
            if status.done or give_up(status):
                return status
            with suppress(TimeoutError):
                task.wait(_REFRESH)
            with suppress(DatabaseUnavailable):
                status = task.status()


def budget_warning(status: TaskStatus) -> str | None:
    """What to say of a budget that has measured nothing, as when its name is misspelt."""
    unused = [name for name in status.budget if name not in status.spent]
    if not (unused and status.succeeded + status.failed and (status.closed_at or status.state == "paused")):
        return None
    names = ", ".join(status.spent) or "nothing"
    return f"the budget names {', '.join(unused)}, which no item has spent so far; they have spent: {names}"


@contextmanager
def _bar(first: TaskStatus) -> Iterator[Callable[[TaskStatus, str], None] | None]:
    """A function that draws the bar with a line of text, or None where nothing can be drawn over."""
    if notebook.is_kernel():
        yield notebook.Bar().draw
    elif stderr.is_terminal:
        columns = (TextColumn(first.job, style="bold"), BarColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=stderr, redirect_stdout=False) as progress:
            bar = progress.add_task("", total=first.total)
            yield lambda now, line: progress.update(bar, description=line, total=now.total, completed=now.settled)
    else:
        yield None


def _stalled(task: "Task") -> Waiting | None:
    why = task.waiting()
    return why if why and why.idle_seconds >= _EXPLAIN_AFTER else None


def _describe(status: TaskStatus, rate: float) -> str:
    if not status.total:
        return f"{status.state}, {counts(status)}"
    parts = [f"{status.settled:,}/{status.total:,} done", f"{status.failed:,} failed"]
    if rate > 0:
        parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min")
        if status.settled < status.total:
            parts.append(f"{timedelta(seconds=round((status.total - status.settled) / rate))} left")
    if status.spent or status.budget:
        parts.append(f"spent {money.describe(status.spent, status.budget)}")
    if status.projected and status.settled < status.total:
        parts.append(f"projected {money.describe(status.projected)}")
    if status.sample:
        parts.append(f"a sample of {status.sample:,}")
    if status.state != "processing":
        parts.append(status.state)
    return ", ".join(parts)
