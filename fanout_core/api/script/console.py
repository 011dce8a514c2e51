"""Lines for a person, on standard error. Users' text is never read as markup or as terminal control codes."""

import re

from rich.console import Console

from fanout_core.model.values import TaskStatus

stderr = Console(markup=False, highlight=False, emoji=False, stderr=True, force_jupyter=False)

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(value: object) -> str:
    """One line, with control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))


def say(line: str, style: str | None = None) -> None:
    """A line for the person, on standard error, so that standard output stays data."""
    stderr.print(plain(line), style=style, soft_wrap=True)


def counts(status: TaskStatus) -> str:
    if status.total is None:
        return "items not listed yet"
    if not status.total:
        return "no items"
    cancelled = f", {status.cancelled:,} cancelled" if status.cancelled else ""
    return f"{status.succeeded:,} of {status.total:,} succeeded, {status.failed:,} failed{cancelled}"
