"""The command that shows the record of a task's calls."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from fanout_core import files
from fanout_core.cli import display, options
from fanout_core.model import messages, money
from fanout_core.model.calls import Call
from fanout_core.model.encoding import dumps
from fanout_core.model.settings import DEFAULT_APP

_SHOWN = 50
_WIDE = 120  # Columns of a terminal that has room for more than the answer.


def calls(
    task_id: options.TaskId,
    key: Annotated[str | None, typer.Option(help="Only the calls of the item with this key.")] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", callback=options.place, help="Write JSON Lines here. It may be a URL, or -."),
    ] = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Show what a task asked its providers, and what they answered: a table on a terminal, or else JSON Lines."""
    if out is not None and Path(out).suffix.lower() in (".csv", ".xlsx"):
        raise typer.BadParameter("calls are written as JSON Lines, so name a .jsonl file", param_hint="--out")
    with options.open_app(app_spec) as app:
        found = app.task(task_id).calls(key)
        if out is not None or not display.stdout.is_terminal:
            files.write_lines((call.as_dict() for call in found), out or "-", stdout=display.stdout.file.fileno())
            return
        rows = [_row(call) for call in islice(found, _SHOWN + 1)]
    if not rows:
        display.say("There are no calls through a provider on record.")
        return
    headers = ["item", "provider", "model", "tokens", "usd", "seconds", "note", "asked", "answered"]
    left_out = () if display.stdout.width >= _WIDE else ("provider", "seconds", "asked")
    kept = [[None if name in left_out else cell for name, cell in zip(headers, row, strict=True)] for row in rows]
    display.print_table(headers, kept[:_SHOWN], optional=headers[:-1])
    if len(rows) > _SHOWN:
        display.say(f"These are the first {_SHOWN}. For all of them, add: --out calls.jsonl")


def summary(call: Call) -> str:
    """A call on one line, without its bodies."""
    tokens = None if call.tokens is None else f"{call.tokens:,} tokens"
    cost = "price unknown" if call.usd is None else f"{money.readable(call.usd)} usd"
    return ", ".join(filter(None, (call.provider, call.model, tokens, cost, f"{call.seconds:.1f} s", _note(call))))


def _row(call: Call) -> tuple[str | None, ...]:
    return (
        f"{call.key or '':.24}",
        call.provider,
        f"{call.model or '':.24}",
        None if call.tokens is None else f"{call.tokens:,}",
        "unknown" if call.usd is None else money.readable(call.usd),
        f"{call.seconds:.1f}",
        _note(call),
        _start(messages.asked(call.request)[-1:], call.request, 24),
        _start(messages.answered(call.response), call.response, 200),
    )


def _note(call: Call) -> str:
    if call.status >= 400:
        return f"HTTP {call.status}"
    return ", ".join(word for word, holds in (("reused", call.reused), ("discarded", call.discarded)) if holds)


def _start(said: list[messages.Message], body: object, length: int) -> str:
    text = " ".join(each.text for each in said) or ("" if body is None else dumps(body))
    text = " ".join(text[: 10 * length].split())
    return text if len(text) <= length else f"{text[: length - 1]}…"
