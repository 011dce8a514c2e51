"""A task's progress: a live bar on a terminal, and plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from fanout_core.api import Task
from fanout_core.cli.display import say, stderr
from fanout_core.vocabulary.errors import DatabaseUnavailable
from fanout_core.vocabulary.values import TaskStatus

_REFRESH = 0.2
_LINE_EVERY = 2.0
_RATE_OVER = 30.0  # Seconds of history behind the rate and the time left.


def follow(task: Task, give_up: Callable[[TaskStatus], bool] = lambda _: False) -> TaskStatus:
    """Show progress until the task is done or `give_up` says so, and return its last status."""
    status = task.status()
    history: deque[tuple[float, int]] = deque()
    said, said_at = (status.state, status.settled), time.monotonic()
    columns = (TextColumn(status.job, style="bold"), BarColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=stderr, disable=not stderr.is_terminal, redirect_stdout=False) as progress:
        bar = progress.add_task("", total=status.total)
        while True:
            now = time.monotonic()
            # Time spent starting up or listing says nothing about the rate.
            while history and (now - history[0][0] > _RATE_OVER or not status.settled):
                history.popleft()
            history.append((now, status.settled))
            line = _describe(status, (status.settled - history[0][1]) / (now - history[0][0] or 1))
            progress.update(bar, description=line, total=status.total, completed=status.settled)
            changed = said != (status.state, status.settled)
            if not stderr.is_terminal and (status.done or (changed and now - said_at > _LINE_EVERY)):
                said, said_at = (status.state, status.settled), now
                say(f"{status.job}: {line}")
            if status.done or give_up(status):
                return status
            with suppress(TimeoutError):
                task.wait(_REFRESH)
            with suppress(DatabaseUnavailable):
                status = task.status()


def _describe(status: TaskStatus, rate: float) -> str:
    if status.total is None:
        return f"{status.state}, items not listed yet"
    parts = [f"{status.settled:,}/{status.total:,} done", f"{status.failed:,} failed"]
    if rate > 0:
        parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min")
        if status.settled < status.total:
            parts.append(f"{timedelta(seconds=round((status.total - status.settled) / rate))} left")
    if status.state != "processing":
        parts.append(status.state)
    return ", ".join(parts)
