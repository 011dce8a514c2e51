"""Commands that submit, show and steer tasks."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

import typer

from fanout_core import files
from fanout_core.api import Task
from fanout_core.api.script.progress import budget_warning, follow
from fanout_core.api.watching.following import Follower
from fanout_core.cli import display, options
from fanout_core.model import money
from fanout_core.model.encoding import dumps
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.model.values import TaskStatus
from fanout_core.store.task import events

_TIME = "%Y-%m-%d %H:%M:%S"


def submit(
    job: Annotated[str, typer.Argument(help="The job's name.")],
    items: options.Items = None,
    param: options.Params = None,
    key: options.Key = None,
    priority: options.Priority = 0,
    max_failed: options.MaxFailed = None,
    group: options.Group = None,
    budget: options.Budget = None,
    sample: options.Sample = None,
    economy: options.Economy = None,
    full_price_after: options.FullPriceAfter = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show its progress until it ends.")] = False,
    key_column: options.KeyColumn = None,
    encoding: options.Encoding = None,
    format: options.Format = None,
    sheet: options.Sheet = None,
    rows: options.Rows = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Submit a task for the workers, and print its id."""
    params, amounts = options.parse_params(param), options.parse_budget(budget)
    given = options.read_items(items, key_column, encoding, format, sheet, rows)
    with options.open_app(app_spec) as app:
        task = app.submit(
            job,
            given,
            params=options.as_declared(app, job, params),
            key=key,
            priority=priority,
            max_failed=max_failed,
            group=group,
            budget=amounts,
            sample=sample,
            economy=options.parse_economy(economy, full_price_after) or False,
        )
        display.show(task.id)
        if watch:
            raise typer.Exit(display.report_end(task, follow(task)))


def tasks(
    job: Annotated[str | None, typer.Option(help="Only this job's.")] = None,
    state: Annotated[str | None, typer.Option(help="Only those in this state.")] = None,
    key: Annotated[str | None, typer.Option(help="Only those with this key.")] = None,
    group: Annotated[str | None, typer.Option(help="Only this group's.")] = None,
    has_failures: Annotated[
        bool | None,
        typer.Option("--has-failures/--no-failures", help="Only those in which something failed, or nothing did."),
    ] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="This task's subtasks, instead of roots.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 50,
    as_json: options.AsJson = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """List tasks, newest first."""
    with options.open_app(app_spec) as app:
        matches = app.tasks(
            job=job, state=state, key=key, group=group, has_failures=has_failures, parent=parent, limit=limit
        )
        found = [task.status() for task in matches]
    if as_json:
        display.show(dumps([each.as_dict() for each in found]))
    else:
        rows = [
            (
                s.id,
                s.job,
                s.parent_item,
                s.group,
                s.state,
                s.created_at.astimezone().strftime(_TIME),
                display.counts(s),
                money.describe(s.spent, s.budget),
                "" if s.closed_at else money.describe(s.projected),
            )
            for s in found
        ]
        display.print_table(
            ["id", "job", "parent item", "group", "state", "submitted", "items", "spent", "projected"],
            rows,
            optional=["parent item", "group", "spent", "projected"],
        )


def status(task_id: options.TaskId, as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Show a task's state and counts, and why it is not moving."""
    with options.open_app(app_spec) as app:
        task = app.task(task_id)
        seen, why, runs = task.status(), task.waiting(), task.failed_runs()
    if as_json:
        display.show(
            dumps(seen.as_dict() | {"waiting": why and why.as_dict(), "failed_runs": [run.as_dict() for run in runs]})
        )
        return
    lines = {
        "task": f"{seen.id} ({seen.job}, on the queue {seen.queue})",
        "parent": seen.parent and f"the item {seen.parent_item} of task {seen.parent}",
        "group": seen.group,
        "state": seen.state,
        "items": display.counts(seen),
        "subtasks": seen.has_subtasks and f"listed by: fanout tasks --parent {seen.id}",
        "spent": money.describe(seen.spent),
        "projected": None if seen.closed_at else money.describe(seen.projected),
        "budget": money.describe(seen.budget),
        "economy": _economy(seen),
        "sample": seen.sample,
        "warning": budget_warning(seen),
        "waiting": why and why.message,
        "error": None if why and why.reason == "paused" else seen.error,
        "result": None if seen.result is None else f"{dumps(seen.result):.2000}",
        "on_finish": None if why and why.reason == "on_item" else "running" if seen.finishing else seen.finish_error,
        "submitted": seen.created_at.astimezone().strftime(_TIME),
        "closed": seen.closed_at and seen.closed_at.astimezone().strftime(_TIME),
    }
    for label, value in lines.items():
        if value:
            display.show(f"{label:<10} {display.plain(value)}")
    for run in runs[-1:]:
        if run.error in f"{seen.error} {seen.finish_error}" or (why and why.reason == "backoff"):
            display.show_failed_run(run)


def watch(
    task_id: options.TaskId,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Show a task's progress and its log until it ends."""
    with options.open_app(app_spec) as app:
        task, follower = app.task(task_id), Follower(None)
        if as_json:
            for event in task.events():
                display.show(dumps(asdict(event) | {"at": event.at.isoformat()}))
            raise typer.Exit(display.report_end(task, task.status()))

        def print_log() -> None:
            """Up to what was there when it began, so that a flood of lines does not freeze the progress."""
            upto = None
            while reading := events.read(app.backend.db, int(task.id), follower.position):
                for event in follower.advance(reading):
                    display.print_event(event)
                upto = reading.last_event if upto is None else upto
                if reading.end >= upto:
                    return

        raise typer.Exit(display.report_end(task, follow(task, also=print_log)))


def results(
    task_id: options.TaskId,
    state: Annotated[str | None, typer.Option(help="Only the items in this state.")] = None,
    out: options.Out = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Write a task's items with their results, as JSON Lines unless the file's ending says CSV or xlsx."""
    if out is not None:
        files.check_writable(out)
    with options.open_app(app_spec) as app:
        display.write_results(app, app.task(task_id), out, state)


def pause(task_id: options.TaskId, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Start no more of a task's items. Running ones finish."""
    _steer(app_spec, task_id, Task.pause)


def resume(
    task_id: options.TaskId,
    budget: options.Budget = None,
    economy: options.Economy = None,
    full_price_after: options.FullPriceAfter = None,
    reorder: Annotated[
        bool, typer.Option("--reorder", help="Ask again for the calls of lost batches, which may then be paid twice.")
    ] = False,
    on_workers: Annotated[bool, typer.Option("--on-workers", help="Give a script's task to the workers.")] = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Carry on with a paused task. A new budget includes what has been spent."""
    amounts = options.parse_budget(budget)
    waits = options.parse_economy(economy, full_price_after)
    _steer(app_spec, task_id, lambda task: task.resume(amounts, economy=waits, reorder=reorder, on_workers=on_workers))


def cancel(task_id: options.TaskId, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Cancel a task's waiting items. Running ones finish."""
    _steer(app_spec, task_id, Task.cancel)


def retry(
    task_id: options.TaskId,
    cancelled: Annotated[bool, typer.Option(help="Run the cancelled items too.")] = True,
    refresh: options.Refresh = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Reopen a closed task for every item that did not succeed."""
    _steer(app_spec, task_id, lambda task: task.retry_failed(cancelled, refresh=refresh or ()))


def _economy(seen: TaskStatus) -> str | None:
    if seen.projected_with_economy:
        return f"off; with it, projected {money.describe(seen.projected_with_economy)}"
    return None if not seen.economy else "on" if seen.economy is True else f"on, for {seen.economy:,.10g} s"


def _steer(app_spec: str, task_id: str, action: Callable[[Task], None]) -> None:
    with options.open_app(app_spec) as app:
        action(task := app.task(task_id))
        seen = task.status()
    reason = f": {seen.error}" if seen.paused_by == "budget" else ""
    display.show(f"Task {seen.id} is {seen.state}{reason} ({display.counts(seen)})")
