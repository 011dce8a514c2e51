"""`fanout run` and `fanout demo`: the database, workers, a task and its results, in one command."""

import importlib
import os
import shlex
import shutil
import tempfile
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from fanout_core import files
from fanout_core.api import Fanout, Task
from fanout_core.api.script.progress import follow
from fanout_core.api.script.running import meet_other_workers
from fanout_core.api.submission.options import Options, unknown_job
from fanout_core.api.submission.submitting import submit
from fanout_core.cli import display, options
from fanout_core.cli.local import local_workers
from fanout_core.model import money
from fanout_core.model.errors import (
    DatabaseUnavailable,
    FanoutError,
    InvalidInput,
    PermanentError,
    UnknownJob,
)
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.model.states import TaskState
from fanout_core.model.values import TaskStatus
from fanout_core.store.operation import task_workers
from fanout_core.store.run import orders

_INTERRUPTED = 130  # As a shell reports Ctrl-C, so that a script does not carry on without its results.


def run(
    job: Annotated[str | None, typer.Argument(help="The job's name.", show_default=False)] = None,
    items: options.Items = None,
    param: options.Params = None,
    out: options.Out = None,
    task_id: Annotated[str | None, typer.Option("--task", metavar="ID", help="Resume this task instead.")] = None,
    key: options.Key = None,
    priority: options.Priority = 0,
    max_failed: options.MaxFailed = None,
    group: options.Group = None,
    budget: options.Budget = None,
    sample: options.Sample = None,
    economy: options.Economy = None,
    full_price_after: options.FullPriceAfter = None,
    processes: options.Processes = options.DEFAULT_PROCESSES,
    threads: options.Threads = options.DEFAULT_THREADS,
    key_column: options.KeyColumn = None,
    encoding: options.Encoding = None,
    format: options.Format = None,
    sheet: options.Sheet = None,
    rows: options.Rows = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Run a job to its end: database, workers, progress bar and results."""
    params, amounts = options.parse_params(param), options.parse_budget(budget)
    waits = options.parse_economy(economy, full_price_after)
    if job is None and task_id is None:
        raise typer.BadParameter("name a job, or a task to resume with --task")
    for_new = {"--items": items, "--param": param, "--key": key, "--priority": priority, "--max-failed": max_failed}
    for name, value in (for_new | {"--group": group, "--sample": sample}).items():
        if task_id is not None and value:
            raise typer.BadParameter("it is for a new task, so it cannot go with --task", param_hint=name)
    if out is not None:
        files.check_writable(out)
    with options.open_app(app_spec) as app:
        if task_id is None:
            _check_job(app, str(job))
            given = options.read_items(items, key_column, encoding, format, sheet, rows)
            app.backend.prepare()
            declared = options.as_declared(app, str(job), params)
            chosen = Options(
                declared, key, priority, max_failed, group, amounts, sample, waits or False, script_only=True
            )
            task = submit(app.backend, str(job), given, chosen)
            # Repeating a command undoes no pause but its own interrupt. Leaving the sample out asks for the rest.
            task_workers.carry_on(app.backend.db, int(task.id))
            if sample is None and task.status().paused_by == "sample":
                task.resume()
            if waits is False:
                orders.set_economy(app.backend.db, int(task.id), 0)
        else:
            task = app.task(task_id)
            _check_job(app, its_job := task.status().job)
            if job not in (None, its_job):
                raise InvalidInput(f"task {task.id} belongs to the job {its_job!r}, not {job!r}")
            changed = amounts is not None or waits is not None
            if (status := task.status()).state is TaskState.PAUSED or (changed and not status.closed_at):
                task.resume(amounts, economy=waits)
        status = _work_on(app, app_spec, task, processes, threads, out)
        code = display.report_end(task, status)
        if out is None and display.stdout.is_terminal:
            display.print_first_results(task, status.total or 0)
        elif status.total or status.state is TaskState.COMPLETED:  # A failed listing must not empty an earlier file.
            display.write_results(app, task, out)
    raise typer.Exit(code)


def demo() -> None:
    """Make sample PDFs, with a scan, a table, a form and a corrupt one, extract them and show the results."""
    if not os.environ.get("FANOUT_LOG_FORMAT"):
        os.environ["FANOUT_LOG_FORMAT"] = "console"  # A person reads this, even through a pipe.
    with options.open_app(DEFAULT_APP) as app:
        app.backend.prepare()
        folder = tempfile.mkdtemp(prefix="fanout-demo-")  # Kept after a Ctrl-C, so that the task can be resumed.
        _write_samples(Path(folder))
        display.say("Extracting sample PDFs. One is corrupt on purpose: it fails, and the rest finish.")
        task = app.submit("extract_documents", params={"folder": folder})
        status = _work_on(app, DEFAULT_APP, task, options.DEFAULT_PROCESSES, options.DEFAULT_THREADS, None)
        shutil.rmtree(folder)
        display.print_first_results(task, status.total or 0)
        display.report_end(task, status)
        if status.state is not TaskState.COMPLETED or status.failed != 1:
            raise FanoutError("the demo expected exactly one failure, its corrupt file")
        display.say("Next, your own: fanout run extract_documents --param folder=DIR --out results.jsonl")


def _write_samples(folder: Path) -> None:
    from fanout_core.documents import ocr

    try:
        # The bundled app is loaded by name, like any other.
        importlib.import_module("fanout_workers.samples").write_samples(folder, scan=ocr.is_installed())
    except PermanentError as error:  # Its way of saying that an extra is missing.
        shutil.rmtree(folder)
        raise FanoutError(str(error)) from None


def _check_job(app: Fanout, name: str) -> None:
    if name not in app.jobs:
        raise UnknownJob(f"{unknown_job(name, app.jobs)} (--app names another app)")


def _work_on(app: Fanout, spec: str, task: Task, processes: int, threads: int, out: str | None) -> TaskStatus:
    """Run workers until the task is done. If it is interrupted or paused, say how to resume, and exit."""
    status = task.status()
    if not status.done:
        meet_other_workers(app.backend, status)
    with local_workers(app, spec, None, processes, threads, int(task.id)) as workers:
        status = follow(task, lambda seen: workers.draining or _has_paused(app, seen))
        if interrupted := workers.draining and not status.done:
            grace = app.backend.settings.grace
            display.say(f"Stopping. Running items get {grace:g} s to finish; Ctrl-C again hands them back now.")
            if app.backend.is_embedded:
                # Or the next run in this folder would take it up, and pay for it, unasked.
                with suppress(DatabaseUnavailable):
                    task_workers.interrupt(app.backend.db, int(task.id))
    with suppress(DatabaseUnavailable):  # An outage is a likely reason for a Ctrl-C, and the task's id is still needed.
        status = task.status()
    if status.done:
        return status
    command = ["fanout", "run", status.job, "--task", task.id]
    if status.paused_by == "budget":
        command += [part for pair in _higher_budget(status).items() for part in ("--budget", "=".join(pair))]
    command += [*(["--out", out] if out else []), *(["--app", spec] if spec != DEFAULT_APP else [])]
    why = "stopped" if interrupted else f"paused{f': {status.error}' if status.error else ''}"
    if sampled := status.paused_by == "sample" and not interrupted:
        if out is None and display.stdout.is_terminal:
            display.print_first_results(task, status.succeeded, "succeeded")
        else:
            display.write_results(app, task, out, "succeeded")
    if status.paused_by:
        display.report_details(task, status)
    display.say(f"Task {task.id} is {why} ({display.counts(status)}). To resume:", "yellow")
    display.say(f"  {shlex.join(command)}")
    raise typer.Exit(_INTERRUPTED if interrupted else 1 if not sampled else 3 if status.failed else 0)


def _has_paused(app: Fanout, status: TaskStatus) -> bool:
    """After a budget or a sample, paid calls and on_item get all the time that they need, and not just the grace."""
    if not status.paused_by:
        return status.state is TaskState.PAUSED
    with suppress(DatabaseUnavailable):
        return task_workers.is_at_rest(app.backend.db, int(status.id))
    return False


def _higher_budget(status: TaskStatus) -> dict[str, str]:
    """One that should see the task to its end. With no projection yet, it is twice what has been spent."""
    needed = status.projected or {
        name: 2 * amount or Decimal(1) for name, amount in (status.budget | status.spent).items()
    }
    return money.as_text(
        {name: max(amount, money.enough(needed.get(name, Decimal(0)))) for name, amount in status.budget.items()}
    )
