"""Commands that show and change caps and limits."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from fanout_core.api import Fanout, operating
from fanout_core.api.operating import KEEP
from fanout_core.cli import display, options
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import InvalidInput
from fanout_core.model.parsing import MAX_INTEGER, Rate
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.store.operation import overview

queues = typer.Typer()
limits = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME")]
_OPTIONAL = ("per process", "per group")
_CONCURRENCY = typer.Option(metavar="N", help="At once, across all pods. 0 holds everything; none removes the bound.")


@queues.callback(invoke_without_command=True)
def list_queues(
    context: typer.Context, as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP
) -> None:
    """Show each queue's cap and load, or change a cap."""
    if context.invoked_subcommand:
        os.environ["FANOUT_APP"] = app_spec  # So that --app may also come before `set` or `reset`.
        return
    with options.open_app(app_spec) as app:
        _show_queues(app, as_json)


@queues.command("set")
def set_queue(
    name: Name,
    concurrency: Annotated[str, _CONCURRENCY],
    as_json: options.AsJson = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Set a queue's cap, now and until it is reset. Running items are not interrupted."""
    cap = _concurrency(concurrency)
    with options.open_app(app_spec) as app:
        operating.set_queue(app, name, cap)
        _show_queues(app, as_json, name)


@queues.command("reset")
def reset_queue(name: Name, as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Go back to the cap in FANOUT_CAPS or the code."""
    with options.open_app(app_spec) as app:
        operating.reset_queue(app, name)
        _show_queues(app, as_json, name)


@limits.callback(invoke_without_command=True)
def list_limits(
    context: typer.Context, as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP
) -> None:
    """Show each limit's bounds, use and holds, or change them."""
    if context.invoked_subcommand:
        os.environ["FANOUT_APP"] = app_spec
        return
    with options.open_app(app_spec) as app:
        _show_limits(app, as_json)


@limits.command("set")
def set_limit(
    name: Name,
    concurrency: Annotated[str | None, _CONCURRENCY] = None,
    rate: Annotated[str | None, typer.Option(metavar="R", help="Such as 600/minute; none removes the bound.")] = None,
    as_json: options.AsJson = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Set a limit's concurrency, its rate or both, now and until it is reset. Running calls are not interrupted."""
    if concurrency is None and rate is None:
        raise typer.BadParameter("give --concurrency, --rate or both")
    bound = KEEP if concurrency is None else _concurrency(concurrency)
    pace = KEEP if rate is None else _rate(rate)
    with options.open_app(app_spec) as app:
        operating.set_limit(app, name, concurrency=bound, rate=pace)
        _show_limits(app, as_json, name)


@limits.command("reset")
def reset_limit(name: Name, as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Go back to the bounds in FANOUT_LIMITS or the code, and reopen the limit."""
    with options.open_app(app_spec) as app:
        operating.reset_limit(app, name)
        _show_limits(app, as_json, name)


@limits.command("reopen")
def reopen_limit(
    name: Name,
    group: Annotated[str | None, typer.Option(help="Only for this group, if the limit is per_group.")] = None,
    as_json: options.AsJson = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """End a hold now, and forget the pace that was found. The bounds stay as they are."""
    with options.open_app(app_spec) as app:
        operating.reopen_limit(app, name, group)
        _show_limits(app, as_json, name)


def _concurrency(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if text.isdecimal() and float(text) <= MAX_INTEGER:
        return int(float(text))
    problem = f"{text!r:.60} is neither a whole number from 0 to {MAX_INTEGER:,} nor none"
    raise typer.BadParameter(problem, param_hint="--concurrency")


def _rate(text: str) -> str | None:
    if text.lower() == "none":
        return None
    try:
        Rate.parse(text)
    except InvalidInput as error:
        raise typer.BadParameter(str(error), param_hint="--rate") from None
    return text


def _show_queues(app: Fanout, as_json: bool, only: str | None = None) -> None:
    found = [queue for queue in overview.queues(app.backend.db) if only in (None, queue.name)]
    if as_json:
        display.show(dumps(asdict(found[0]) if only else [asdict(queue) for queue in found]))
        return
    rows = [
        (
            q.name,
            _bound(q.concurrency, q.source),
            q.per_process,
            q.per_group,
            q.running,
            q.ready,
            q.delayed,
            _duration(q.oldest_wait),
            q.workers,
        )
        for q in found
    ]
    _table("queue", ["cap", *_OPTIONAL, "running", "ready", "delayed", "oldest wait", "workers"], rows)


def _show_limits(app: Fanout, as_json: bool, only: str | None = None) -> None:
    found = [limit for limit in overview.limits(app.backend.db) if only in (None, limit.name)]
    if as_json:
        display.show(dumps(asdict(found[0]) if only else [asdict(limit) for limit in found]))
        return
    rows = []
    for limit in found:
        rate = Rate(limit.rate, limit.period) if limit.rate and limit.period else None
        bounds = _bound(limit.concurrency, limit.source), _bound(rate, limit.rate_source)
        held = "outage" if limit.held == "outage" else _duration(limit.shut_for)
        rows.append((limit.name, *bounds, "yes" if limit.per_group else None, limit.running, limit.waiting, held))
    _table("limit", ["concurrency", "rate", "per group", "running", "waiting", "held for"], rows)
    if lines := [display.plain(line) for limit in found for line in limit.troubles()]:
        display.show("\n".join(["", *lines]))


def _table(kind: str, headers: list[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        display.print_table([kind, *headers], rows, _OPTIONAL)
    else:
        display.say(f"No worker has declared a {kind} yet.")


def _bound(value: object, source: str) -> str:
    return f"{'none' if value is None else value} ({source})"


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds):,} s" if seconds else "-"
