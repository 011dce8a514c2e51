"""The `fanout` command."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

from fanout_core.cli import (
    batch,
    cache,
    calls,
    capacity,
    checking,
    display,
    editing,
    schedules,
    services,
    serving,
    tasks,
    upkeep,
)
from fanout_core.model.errors import FanoutError
from fanout_core.model.masking import mask
from fanout_core.model.version import VERSION

cli = typer.Typer(
    help="Run one operation over many items, on Postgres alone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, and so a database URL.
)


def _add(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        cli.command(rich_help_panel=panel)(command)


_add("Run a batch", batch.demo, batch.run, serving.dev)
_add("Tasks", tasks.submit, tasks.tasks, tasks.status, tasks.watch, tasks.results, editing.item, calls.calls)
_add("Steer a task", tasks.pause, tasks.resume, tasks.cancel, tasks.retry)
_add("Edit a task", editing.add, editing.redo, editing.rerun, editing.delete)
_add("Check the answers", checking.compare, checking.correct, checking.uncorrect)
_add("Operate", services.migrate, services.worker, services.workers, upkeep.sweep, upkeep.doctor, serving.serve)
_add("Operate", schedules.schedules)
cli.add_typer(capacity.queues, name="queues", rich_help_panel="Operate")
cli.add_typer(capacity.limits, name="limits", rich_help_panel="Operate")
cli.add_typer(cache.cache, name="cache", rich_help_panel="Operate")


def _show_version(asked: bool) -> None:
    if asked:
        display.show(f"fanout {VERSION}")
        raise typer.Exit


@cli.callback()
def _before_any_command(
    app: Annotated[str | None, typer.Option(hidden=True)] = None,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    if app:
        os.environ["FANOUT_APP"] = app  # So that --app may also come before the command.


def main() -> None:
    """Exit with 0 when all went well, 1 on an error, 2 on wrong usage, and 3 when items did not succeed."""
    try:
        cli(prog_name="fanout")
    except FanoutError as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)  # noqa: T201
        sys.exit(1)
    except Exception:
        sys.exit(mask(traceback.format_exc()).rstrip())
