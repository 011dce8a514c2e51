"""`fanout schedules`."""

import json
from dataclasses import asdict
from datetime import datetime

from fanout_core.cli import display, options
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.store.task.schedules import ScheduleStatus


def schedules(as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """List the schedules that workers have declared, with their next and last runs."""
    with options.open_app(app_spec) as app:
        found = app.schedules()
    if as_json:
        display.show(json.dumps([asdict(each) for each in found], default=datetime.isoformat))
    elif found:
        headers = ["schedule", "job", "cron", "zone", "next", "last", "task", "note"]
        display.print_table(headers, map(_row, found), optional=["note"])
    else:
        display.say("No worker has declared a schedule.")


def _row(status: ScheduleStatus) -> list[str]:
    notes = [] if status.active else ["no running worker declares it"]
    if status.skipped_at:
        notes.append(f"skipped {_time(status.skipped_at)}: {status.error}")
    if status.last_failed:
        notes.append(f"{status.last_failed:,} of its items failed")
    task = f"{status.last_task} {status.last_state}" if status.last_task else ""
    times = [_time(status.next_at), _time(status.last_at)]
    return [status.name, status.job, status.cron, status.timezone, *times, task, "; ".join(notes)]


def _time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}" if moment else ""
