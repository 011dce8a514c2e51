"""Commands that change a task after its submission, and that look into one item."""

import shlex
from itertools import islice
from typing import Annotated, Any

import typer

from fanout_core.api import Task
from fanout_core.api.results import calls
from fanout_core.api.script.progress import follow
from fanout_core.api.submission import editing
from fanout_core.api.submission.editing import check_changed
from fanout_core.cli import display, options
from fanout_core.cli.calls import summary
from fanout_core.model import money
from fanout_core.model.encoding import dumps
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.model.states import ItemState
from fanout_core.model.words import counted

_CALLS_SHOWN = 20


def add(
    task_id: options.TaskId,
    items: options.Items = None,
    changed: Annotated[
        str, typer.Option(metavar="refuse|replace|keep", help="What to do if the task has a key with other data.")
    ] = "refuse",
    key_column: options.KeyColumn = None,
    encoding: options.Encoding = None,
    format: options.Format = None,
    sheet: options.Sheet = None,
    rows: options.Rows = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Add items to a task, skipping those that it has. Without --items, the job lists again."""
    given = options.read_items(items, key_column, encoding, format, sheet, rows)
    with options.open_app(app_spec) as app:
        added = (task := app.task(task_id)).add(given, changed=check_changed(changed))
        _report(
            task,
            "The job will list again once a worker takes the task up"
            if added is None
            else f"Added {counted(added, 'item')}",
        )


def redo(
    task_id: options.TaskId,
    keys: Annotated[list[str], typer.Argument(metavar="KEY...", help="The items' keys.")],
    refresh: options.Refresh = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Run some of a task's items again, whatever their outcome."""
    with options.open_app(app_spec) as app:
        task = app.task(task_id)
        _report(task, f"{counted(task.redo(keys, refresh=refresh or ()), 'item')} will run again")


def rerun(
    task_id: options.TaskId,
    param: options.Params = None,
    key: options.Key = None,
    priority: Annotated[int | None, typer.Option(help="A higher one goes first.")] = None,
    max_failed: options.MaxFailed = None,
    group: options.Group = None,
    budget: options.Budget = None,
    sample: Annotated[int | None, typer.Option(min=0, help="Pause after this many items; 0 runs them all.")] = None,
    economy: options.Economy = None,
    full_price_after: options.FullPriceAfter = None,
    refresh: options.Refresh = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show its progress until it ends.")] = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Submit a new task on this task's items, and print its id. Params and options that are not given stay the same."""
    params = options.parse_params(param)
    given: dict[str, Any] = {
        "key": key,
        "priority": priority,
        "max_failed": max_failed,
        "group": group,
        "refresh": refresh,
        "economy": options.parse_economy(economy, full_price_after),
    }
    given["budget"] = options.parse_budget(budget)
    changes = {name: value for name, value in given.items() if value is not None}
    if sample is not None:
        changes["sample"] = sample or None
    with options.open_app(app_spec) as app:
        first = app.task(task_id)
        changes["params"] = first.params | options.as_declared(app, first.status().job, params)
        task = app.task(str(editing.rerun(app.backend, int(first.id), changes)))
        display.show(task.id)
        if watch:
            raise typer.Exit(display.report_end(task, follow(task)))


def delete(task_id: options.TaskId, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Delete a task that has ended, with its items, results and log. This cannot be undone."""
    with options.open_app(app_spec) as app:
        (task := app.task(task_id)).delete()
    display.show(f"Task {task.id} is deleted.")


def item(
    task_id: options.TaskId,
    key: Annotated[str, typer.Argument(help="The item's key.")],
    as_json: options.AsJson = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Show one item, with its subtasks, its stored steps, its calls and the traceback of each failed run."""
    with options.open_app(app_spec) as app:
        found = (task := app.task(task_id)).item(key)
        made = list(islice(calls.of_task(app.backend, int(task.id), found.position, bodies=False), _CALLS_SHOWN + 1))
        subtasks = [app.task(subtask).status() for subtask in found.subtasks]
    if as_json:
        display.show(dumps(found.as_dict()))
        return
    lines = [("key", found.key), ("state", found.state), ("attempts", found.attempts), ("data", _brief(found.data))]
    lines += [("result", _brief(found.result))] if found.state is ItemState.SUCCEEDED else []
    lines += [("previous", _brief(found.previous_result))] if found.previous_result is not None else []
    lines += [("corrected", _brief(found.correction))] if found.correction else []
    lines += [("error", found.error)] if found.error else []
    lines += [("spent", money.describe(found.spent))] if found.spent else []
    lines += [("on_item", found.on_item_error)] if found.on_item_error else []
    lines += [("wakes", f"{found.sleeps_until.astimezone():%Y-%m-%d %H:%M:%S}")] if found.sleeps_until else []
    lines += [("subtask", f"{s.id} ({s.job}) is {s.state} ({display.counts(s)})") for s in subtasks]
    lines += [("step", f"{name} = {_brief(value)}") for name, value in found.steps.items()]
    lines += [("call", summary(call)) for call in made[:_CALLS_SHOWN]]
    if made:
        rest = "there are more; " if len(made) > _CALLS_SHOWN else ""
        lines.append(("calls", f"{rest}to read them: fanout calls {task.id} --key {shlex.quote(key)}"))
    for label, value in lines:
        display.show(f"{label:<10} {display.plain(value)}")
    for run in found.history:
        display.show_failed_run(run)


def _brief(value: object) -> str:
    text = dumps(value)
    return text if len(text) <= 2000 else f"{text[:2000]}... (--json shows it all)"


def _report(task: Task, what: str) -> None:
    seen = task.status()
    display.show(f"{what}. Task {seen.id} is {seen.state} ({display.counts(seen)})")
