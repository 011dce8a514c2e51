"""Making one task for each tick of a schedule.

Every worker does this, with no leader. A tick is part of its task's key, so all who submit it get the same task. The
schedule moves on only afterwards, so a worker that dies in between loses nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import structlog
from pydantic import BaseModel

from fanout_core.api.backend import Backend
from fanout_core.api.submission import submitting
from fanout_core.api.submission.options import Options, unknown_job
from fanout_core.model.catalog import Catalog
from fanout_core.model.cron import Cron
from fanout_core.model.errors import DatabaseUnavailable, InvalidInput, SchemaError
from fanout_core.store.operation import sweeping
from fanout_core.store.task import schedules
from fanout_core.store.task.schedules import SILENCE, Progress
from fanout_core.store.task.spooling import spooled

GivenParams = Mapping[str, Any] | BaseModel | None

_TIME_TO_START = timedelta(minutes=5)  # For a pod, before a tick that would be skipped if it were late.

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Schedule:
    """See Fanout.schedule."""

    name: str
    job: str
    cron: Cron
    items: list[Any] | None
    params: GivenParams | Callable[[datetime], GivenParams]
    options: Options
    overlap: bool
    catch_up: bool


def check(backend: Backend, schedule: Schedule) -> None:
    """Refuse now what would fail at every tick. It needs no database."""
    jobs = backend.catalog.jobs
    if schedule.job not in jobs:
        raise InvalidInput(f"declare a job before its schedule: {unknown_job(schedule.job, jobs)}", "job")
    job = jobs[schedule.job]
    if schedule.items is None and not job.has_items:
        raise InvalidInput(f"give the schedule its items, or first give {job.name!r} an `items` function", "items")
    for field in ("overlap", "catch_up"):
        if not isinstance(getattr(schedule, field), bool):
            raise InvalidInput(f"{field} must be True or False, not {getattr(schedule, field)!r:.60}", field)
    with spooled(schedule.items or ()):
        pass
    if callable(schedule.params):
        schedule.options.new_task(replace(job, params_schema=None), Catalog())
    else:
        replace(schedule.options, params=schedule.params).new_task(job, backend.catalog)


def run_due(backend: Backend, declared: Mapping[str, Schedule], now: datetime, *, starting: bool = False) -> None:
    """Deal with the ticks up to `now`.

    While workers disagree on a schedule's job or times, it follows the one that was `starting` last.
    """
    stored = schedules.progress(backend.db)
    for name, schedule in declared.items():
        cron = schedule.cron
        if (progress := stored.get(name)) is not None:
            same = (progress.job, progress.cron, progress.timezone) == (schedule.job, cron.expression, cron.timezone)
            if not (same or starting or now - progress.checked_at > SILENCE):
                continue
            if tick := cron.latest(progress.checked_at, now):
                _run(backend, schedule, progress, tick, now)
            elif same and now - progress.checked_at < SILENCE / 3:
                continue
        _mark_checked(backend, schedule, now)


def announce(backend: Backend, declared: Mapping[str, Schedule], app_spec: str) -> None:
    """Store what a deploy may have added, changed or removed while no worker ran, and make no task."""
    stored, now = schedules.progress(backend.db), sweeping.now(backend.db)
    for name, schedule in declared.items():
        if name not in stored:
            _mark_checked(backend, schedule, now)
        elif now - stored[name].checked_at > SILENCE:
            _mark_checked(backend, schedule, stored[name].checked_at)
    schedules.record_announced(backend.db, app_spec, list(declared))


def _mark_checked(backend: Backend, schedule: Schedule, now: datetime) -> None:
    queue = backend.catalog.jobs[schedule.job].queue
    lead = timedelta() if schedule.catch_up else _TIME_TO_START
    schedules.mark_checked(backend.db, schedule.name, schedule.job, schedule.cron, now, queue=queue, lead=lead)


def _run(backend: Backend, schedule: Schedule, progress: Progress, tick: datetime, now: datetime) -> None:
    if not schedule.catch_up and now - tick > SILENCE:
        reason = "no worker got to it within a minute"
    elif not schedule.overlap and progress.open_task is not None:
        reason = f"task {progress.open_task} was still open"
    else:
        try:
            task_id = _submit(backend, schedule, tick)
        except (DatabaseUnavailable, SchemaError):
            raise
        except Exception as error:  # The user's `params` function may raise anything.
            reason = f"{type(error).__name__}: {error}"
        else:
            schedules.record_task(backend.db, schedule.name, tick, task_id)
            return
    if schedules.record_skip(backend.db, schedule.name, tick, reason):
        log.warning("tick_skipped", schedule=schedule.name, tick=tick.isoformat(), reason=reason)


def _submit(backend: Backend, schedule: Schedule, tick: datetime) -> int:
    key = f"{schedule.name}@{tick.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    params = schedule.params(schedule.cron.local(tick)) if callable(schedule.params) else schedule.params
    options = replace(schedule.options, key=key, params=params, scheduled=True)
    return int(submitting.submit(backend, schedule.job, schedule.items, options).id)
