"""Commands that compare a task's answers, and correct them."""

import json
from contextlib import suppress
from typing import Annotated, Any

import typer

from fanout_core.cli import display, options
from fanout_core.model import answers
from fanout_core.model.encoding import dumps
from fanout_core.model.settings import DEFAULT_APP


def compare(
    task_id: options.TaskId,
    other: Annotated[str, typer.Argument(help="Another task's id, or a file of known answers.")],
    column: Annotated[list[str] | None, typer.Option(help="Compare only this column. Repeatable.")] = None,
    key_column: options.KeyColumn = None,
    encoding: options.Encoding = None,
    format: options.Format = None,
    sheet: options.Sheet = None,
    rows: options.Rows = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the scores, then every difference, as JSON Lines.")
    ] = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Show how far a task's answers agree with another task's, or with known ones."""
    with options.open_app(app_spec) as app:
        known = (
            app.task(other)
            if other.isdecimal()
            else options.read_items(other, key_column, encoding, format, sheet, rows)
        )
        found = app.task(task_id).compare(known, key_column=key_column, columns=column)
    if not as_json:
        display.show(str(found))
        return
    scores = {name: vars(score) for name, score in found.columns.items()}
    counts = {"missing_count": len(found.missing), "extra_count": len(found.extra)}
    display.show(dumps({"columns": scores, "ignored": found.ignored} | counts))
    for difference in found.differences:
        display.show(dumps(vars(difference)))


def correct(
    task_id: options.TaskId,
    key: Annotated[str, typer.Argument(help="The item's key.")],
    values: Annotated[
        list[str],
        typer.Argument(metavar="COLUMN=V...", help="V is text, or a number or truth if the result's is. K:=V is JSON."),
    ],
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Store your own values for some columns of one item. The handler's result stays on record."""
    given = options.parse_params(values, "COLUMN=V")
    with options.open_app(app_spec) as app:
        task = app.task(task_id)
        had = answers.columns_of(task.item(key).result)
        as_text = {pair.partition("=")[0] for pair in values}
        task.correct(key, {n: _like(had.get(n), v) if n in as_text else v for n, v in given.items()})
        _report(task.item(key).correction, key)


def uncorrect(
    task_id: options.TaskId,
    key: Annotated[str, typer.Argument(help="The item's key.")],
    column: Annotated[list[str] | None, typer.Option(help="Take back only this column's. Repeatable.")] = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Take back an item's corrections."""
    with options.open_app(app_spec) as app:
        (task := app.task(task_id)).uncorrect(key, column)
        _report(task.item(key).correction, key)


def _like(had: Any, text: str) -> Any:
    """Text stays text where the handler gave text. Elsewhere, what spells a number or a truth is one."""
    with suppress(ValueError, RecursionError):
        if not isinstance(had, str) and isinstance(value := json.loads(text), int | float):
            return value
    return text


def _report(correction: dict[str, Any], key: str) -> None:
    display.show(
        display.plain(f"Item {key} has " + (f"the correction {dumps(correction)}" if correction else "no correction"))
    )
