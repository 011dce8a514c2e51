"""Reading a task's events."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fanout_core.model.values import Event, TaskStatus
from fanout_core.store.connection.database import Executor
from fanout_core.store.task import tasks

_PAGE = 100  # A log event is some 14 KB at most, so this bounds what one reader holds.
_HISTORY_POINTS = 500  # About one for each pixel of a chart.
_HISTORY_TURNS = 100


@dataclass(frozen=True)
class Reading:
    """One snapshot of a task's progress, with its events after the number `start` and up to `end`.

    `version` only rises as the task changes. `final` is its status, if it is done and no event is left to read.
    """

    at: datetime
    progress: dict[str, Any]
    version: tuple[int, ...]
    last_event: int
    start: int
    events: list[Event]
    final: TaskStatus | None

    @property
    def end(self) -> int:
        return min(self.start + _PAGE, self.last_event)

    @property
    def done(self) -> bool:
        return bool(self.version[-1])

    @property
    def complete(self) -> bool:
        return self.end == self.last_event


def read(db: Executor, task_id: int, after: int | None) -> Reading | None:
    """Read on from the event `after`, or from the oldest kept if that one is trimmed or unknown. None for no task."""
    rows = db.rows(
        f"""SELECT clock_timestamp(), fanout.progress_of(t), t.closed_at IS NOT NULL AND NOT t.finishing,
                t.last_event, start, page.*
            FROM fanout.task t,
                greatest(0, t.last_event - fanout.events_kept(),
                    CASE WHEN %(after)s <= t.last_event THEN %(after)s::bigint END) start,
                LATERAL (
                    SELECT array_agg(kind), array_agg(number), array_agg(at), json_agg(data) FROM (
                        SELECT * FROM fanout.event WHERE task_id = t.id AND number > start AND number <= start + {_PAGE}
                        ORDER BY number
                    ) e
                ) page
            WHERE t.id = %(task)s""",
        {"task": task_id, "after": after},
    )
    if not rows:
        return None
    at, progress, done, last_event, start, *columns = rows[0]
    events = [
        Event(kind, number, when.astimezone(UTC), data)
        for kind, number, when, data in zip(*(column or () for column in columns), strict=True)
    ]
    # Its result may be megabytes, so the status is fetched only at the very end.
    status = tasks.status(db, task_id) if done and start + _PAGE >= last_event else None
    settled = progress["succeeded"] + progress["failed"] + progress["cancelled"]
    # Only a retry lowers the counters, and it adds an event.
    version = (last_event, progress["total"] is not None, settled, done)
    final = status if status and status.done else None
    return Reading(at.astimezone(UTC), progress, version, last_event, start, events, final)


def history(db: Executor, task_id: int) -> list[dict[str, Any]]:
    """A task's progress over time, oldest first, each with its time `at`. An open task's last point is now."""
    rows = db.rows(
        """SELECT at, data FROM (
               SELECT number, at, data FROM fanout.event WHERE task_id = %(task)s AND kind <> 'log'
               UNION ALL
               SELECT last_event + 1, clock_timestamp(), fanout.progress_of(t) FROM fanout.task t
               WHERE id = %(task)s AND closed_at IS NULL
           ) points ORDER BY number""",
        {"task": task_id},
    )
    step = len(rows) // _HISTORY_POINTS + 1
    states = [None, *(data["state"] for _, data in rows), None]
    # Without the points around a change of state, a pause would look like slow work.
    turns = [index for index in range(len(rows)) if len(set(states[index : index + 3])) > 1][-_HISTORY_TURNS:]
    kept = (rows[index] for index in sorted({*range(0, len(rows), step), *turns}))
    return [data | {"at": at.astimezone(UTC).isoformat()} for at, data in kept]
