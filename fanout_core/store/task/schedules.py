"""How far each schedule has got."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from fanout_core.model.cron import Cron
from fanout_core.model.encoding import storable
from fanout_core.model.states import TaskState
from fanout_core.store.connection.database import Database, Executor

# A schedule that no worker has checked for this long is not running.
SILENCE = timedelta(seconds=60)
_FORGET_AFTER = timedelta(days=7)


class Progress(NamedTuple):
    """`open_task` is the schedule's last task, unless that is done."""

    job: str
    cron: str
    timezone: str
    checked_at: datetime
    open_task: int | None


@dataclass(frozen=True)
class ScheduleStatus:
    """It is `active` while a running worker declares it. `last_at` is the tick that made `last_task`.

    If a later tick made no task, that is `skipped_at`, and `error` says why.
    """

    name: str
    job: str
    cron: str
    timezone: str
    active: bool
    next_at: datetime | None
    last_at: datetime | None
    last_task: str | None
    last_state: TaskState | None
    skipped_at: datetime | None
    error: str | None
    last_succeeded: int | None = None
    last_failed: int | None = None


def progress(db: Executor) -> dict[str, Progress]:
    rows = db.rows(
        """SELECT name, job, cron, timezone, checked_at,
               (SELECT id FROM fanout.task WHERE id = last_task AND (closed_at IS NULL OR finishing))
           FROM fanout.schedule"""
    )
    return {name: Progress(*rest) for name, *rest in rows}


def mark_checked(db: Database, name: str, job: str, cron: Cron, now: datetime, *, queue: str, lead: timedelta) -> None:
    """Record that this definition is in force, and that its ticks up to `now` have been dealt with.

    The next tick is demand on `queue`, from `lead` before it.
    """
    db.write(
        """INSERT INTO fanout.schedule AS s (name, job, cron, timezone, checked_at, next_at, queue, wake_at)
           VALUES (%(name)s, %(job)s, %(expression)s, %(timezone)s, %(now)s, %(next)s, %(queue)s,
               %(next)s::timestamptz - %(lead)s)
           ON CONFLICT (name) DO UPDATE SET job = excluded.job, cron = excluded.cron, timezone = excluded.timezone,
               checked_at = excluded.checked_at, next_at = excluded.next_at, queue = excluded.queue,
               wake_at = excluded.wake_at
           WHERE s.checked_at <= excluded.checked_at""",
        {"name": name, "job": job, "now": now, "next": cron.after(now), "queue": queue, "lead": lead} | vars(cron),
    )


def record_announced(db: Database, app_spec: str, names: list[str]) -> None:
    """Record all of this app's schedules. One that it had before, and that no worker runs, then wakes no pool."""
    db.write(
        """UPDATE fanout.schedule SET announced_by = %(app)s
           WHERE name = ANY (%(names)s) AND announced_by IS DISTINCT FROM %(app)s;
           UPDATE fanout.schedule SET announced_by = NULL, wake_at = NULL
           WHERE name <> ALL (%(names)s) AND announced_by = %(app)s AND checked_at < now() - %(silence)s""",
        {"app": app_spec, "names": names, "silence": SILENCE},
    )


def record_task(db: Database, name: str, tick: datetime, task_id: int) -> None:
    db.write(
        """UPDATE fanout.schedule SET last_at = %(tick)s, last_task = %(task)s
           WHERE name = %(name)s AND (last_at >= %(tick)s) IS NOT TRUE""",
        {"name": name, "tick": tick, "task": task_id},
    )


def record_skip(db: Database, name: str, tick: datetime, reason: str) -> bool:
    """Returns whether this is news. It is not if another worker has dealt with the tick."""
    return bool(
        db.write(
            """UPDATE fanout.schedule SET skipped_at = %(tick)s, error = %(reason)s
               WHERE name = %(name)s AND (greatest(last_at, skipped_at) >= %(tick)s) IS NOT TRUE RETURNING true""",
            {"name": name, "tick": tick, "reason": storable(reason)},
        )
    )


def statuses(db: Executor) -> list[ScheduleStatus]:
    rows = db.rows(
        """SELECT name, s.job, cron, timezone, active, CASE WHEN active THEN next_at END, last_at, t.id::text, t.state,
               CASE WHEN skipped THEN skipped_at END, CASE WHEN skipped THEN s.error END, t.succeeded, t.failed
           FROM fanout.schedule s LEFT JOIN fanout.task t ON t.id = last_task, LATERAL (
               SELECT checked_at > now() - %(silence)s, skipped_at > coalesce(last_at, '-infinity')) x(active, skipped)
           ORDER BY name""",
        {"silence": SILENCE},
    )
    return [_status([each.astimezone(UTC) if isinstance(each, datetime) else each for each in row]) for row in rows]


def _status(values: list[Any]) -> ScheduleStatus:
    status = ScheduleStatus(*values)
    return replace(status, last_state=status.last_state and TaskState(status.last_state))


def forget_removed(db: Database) -> None:
    """Silence alone does not show that a schedule was removed, since its pool may be at zero until the next tick.

    A tick that a worker of its queue has passed over does, even if the sweeper's app never had the schedule.
    """
    db.write(
        """UPDATE fanout.schedule s SET wake_at = NULL
           WHERE wake_at IS NOT NULL AND next_at < now() - %(silence)s AND EXISTS (
               SELECT FROM fanout.worker WHERE s.queue = ANY (queues) AND started_at < now() - %(silence)s
                   AND expires_at > now() AND NOT draining)""",
        {"silence": SILENCE},
    )
    db.write(
        """DELETE FROM fanout.schedule
           WHERE checked_at < now() - %(age)s AND (next_at >= now() - %(age)s) IS NOT TRUE""",
        {"age": _FORGET_AFTER},
    )
