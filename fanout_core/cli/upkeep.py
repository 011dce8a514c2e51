"""`fanout sweep` and `fanout doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from fanout_core import upkeep
from fanout_core.api.submission import scheduling
from fanout_core.cli import display, options
from fanout_core.cli.display import plain, stdout
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.upkeep import Level

_STYLES = {Level.OK: "green", Level.WARNING: "yellow", Level.FAULT: "red"}


def sweep(
    stuck_after: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="Fail a task with no progress and no reason to wait for so long."),
    ] = upkeep.STUCK_AFTER,
    keep_days: Annotated[
        float | None,
        typer.Option(min=0, metavar="N", help="Delete what ended more than N days ago. Without it, all is kept."),
    ] = None,
    as_json: options.AsJson = False,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Repair what can be repaired and close what is stuck, in one pass. Safe beside workers and other sweeps."""
    with options.open_app(app_spec) as app:
        report = upkeep.sweep(app.backend.db, stuck_after, keep_days)
        scheduling.announce(app.backend, app.declared_schedules, app_spec)
    if as_json:
        display.show(json.dumps(asdict(report)))
    else:
        display.show("\n".join(map(plain, report.lines())) or "Nothing to do.")
    raise typer.Exit(1 if report.problems else 0)


def doctor(as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Check the database, workers, queues, sweeper and counters, and say what to do. Exits with 1 on a fault."""
    with options.open_app(app_spec) as app:
        findings = upkeep.diagnose(app.backend.unchecked)
    healthy = all(finding.level is not Level.FAULT for finding in findings)
    if as_json:
        display.show(json.dumps({"ok": healthy, "findings": [asdict(finding) for finding in findings]}))
    else:
        for finding in findings:
            stdout.print(f"{finding.level:9}", style=_STYLES[finding.level], end="")
            stdout.print(f"{finding.check:14}{plain(finding.message)}", soft_wrap=True)
            if finding.advice:
                stdout.print(f"{'':23}{plain(finding.advice)}", soft_wrap=True)
    raise typer.Exit(0 if healthy else 1)
