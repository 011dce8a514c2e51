"""The sweeper's reads, repairs and retention. Each write is one short transaction that is safe to repeat."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from fanout_core.model.states import TaskState
from fanout_core.store.connection.database import BY_INDEX, Database, Executor, Row

BATCH = 5000  # Positions in one repair, as in fanout.clear_task. Settling waits while one is written.
FIRST_MESSAGE_ID = "00000000-0000-0000-0000-000000000000"

_LONG_READ = 600.0  # Seconds, for a statement that may read all ten million rows of a task. It holds no lock meanwhile.
# Fanout holds a task's row for milliseconds. If something else keeps one, the other tasks still need sweeping.
_IMPATIENT = "SET LOCAL lock_timeout = '3s'; "
# Closed tasks never change, so only the newest are counted again: this many, up to this many items in all.
_RECENT_TASKS, _RECENT_ITEMS = 100, 1_000_000
_SET_TASKS, _SET_ITEMS = 200, 200_000  # One statement looks at this many tasks, with about this many items.


class Counts(NamedTuple):
    items: int
    succeeded: int
    failed: int
    cancelled: int


class Audit(NamedTuple):
    """A task's counters and the counts of its rows, from one snapshot."""

    state: TaskState
    closed: bool
    dispatched: int
    progress_at: datetime
    counters: Counts
    rows: Counts


def now(db: Executor) -> datetime:
    moment: datetime = db.rows("SELECT clock_timestamp()")[0][0]
    return moment


def lapsed_leases(db: Executor) -> dict[int, float]:
    """The length, in seconds, of each worker's lease that has run out."""
    rows = db.rows("SELECT id, date_part('epoch', lease) FROM fanout.worker WHERE expires_at < clock_timestamp()")
    return {row[0]: row[1] for row in rows}


def registered(db: Executor) -> set[int]:
    """The workers that have neither left nor been reclaimed."""
    return {worker for (worker,) in db.rows("SELECT id FROM fanout.worker")}


def release_ownerless(db: Database) -> int:
    """Hand back the claims of processes that have no row, and so no lease that could lapse. Returns how many."""
    released: int = _value(
        db,
        f"""{BY_INDEX} SELECT fanout.release_claims(gone, '{{}}', statement_timestamp(), 'released', NULL)
           FROM (SELECT ARRAY(SELECT owner FROM fanout.queue WHERE owner IS NOT NULL
                              EXCEPT SELECT id FROM fanout.process)) o(gone)""",
    )
    return released


def task_sets(db: Executor) -> Iterator[list[int]]:
    """The tasks to look at, in sets: those that have not ended, and the newest others, as far as they count quickly."""
    rows = db.rows(
        """SELECT id, listed FROM fanout.task WHERE closed_at IS NULL OR finishing
           UNION ALL
           SELECT id, listed FROM (
               SELECT id, listed, sum(listed) OVER (ORDER BY id DESC) AS items FROM fanout.task
               WHERE closed_at IS NOT NULL AND NOT finishing AND listed <= %(items)s ORDER BY id DESC LIMIT %(tasks)s
           ) newest WHERE items <= %(items)s ORDER BY id""",
        {"tasks": _RECENT_TASKS, "items": _RECENT_ITEMS},
    )
    tasks: list[int] = []
    items = 0
    for task, listed in rows:
        if tasks and (len(tasks) == _SET_TASKS or items + listed > _SET_ITEMS):
            yield tasks
            tasks, items = [], 0
        tasks.append(task)
        items += listed
    if tasks:
        yield tasks


def audits(db: Database, tasks: list[int]) -> dict[int, Audit]:
    """For those of the tasks that exist."""
    rows = db.rows(
        f"""{BY_INDEX} SELECT t.id, t.state, t.closed_at IS NOT NULL, t.next_position, t.progress_at,
               t.listed, t.succeeded, t.failed, t.cancelled, i.*
           FROM fanout.task t, LATERAL (
               SELECT count(*), count(*) FILTER (WHERE state = 'succeeded'), count(*) FILTER (WHERE state = 'failed'),
                   count(*) FILTER (WHERE state = 'cancelled')
               FROM fanout.item WHERE task_id = t.id) i
           WHERE t.id = ANY (%(tasks)s::bigint[]) ORDER BY t.id""",
        {"tasks": tasks},
        deadline=_LONG_READ,
    )
    return {
        task: Audit(TaskState(state), closed, dispatched, progress_at, Counts(*counts[:4]), Counts(*counts[4:]))
        for task, state, closed, dispatched, progress_at, *counts in rows
    }


def audit(db: Database, task: int) -> Audit | None:
    """None if there is no such task."""
    return audits(db, [task]).get(task)


def in_doubt(db: Database, tasks: list[int], stuck_after: float) -> set[int]:
    """Those of the tasks that may lack a message or be stuck."""
    sql = "SELECT fanout.in_doubt(%(tasks)s::bigint[], %(batch)s, %(after)s)"
    return set(_write(db, sql, {"tasks": tasks, "batch": BATCH, "after": stuck_after}, _LONG_READ)[0][0])


def store_counts(db: Database, task: int, seen: Audit) -> bool:
    """Set the counters to the audit's counts, unless the task has moved since or is closed with items pending."""
    sql = "SELECT fanout.store_counts(%(task)s, %(at)s, %(succeeded)s, %(failed)s, %(cancelled)s)"
    return bool(_value(db, sql, task=task, at=seen.progress_at, **seen.rows._asdict()))


def replace_lost_items(db: Database, task: int, start: int) -> int:
    """Fill the gaps in one batch of an open task's items with failed ones, uncounted. Returns how many."""
    sql = "SELECT fanout.replace_lost_items(%(task)s, %(start)s, %(end)s)"
    return int(_value(db, sql, task=task, start=start, end=start + BATCH))


def restore_children(db: Database, task: int, start: int) -> int:
    """Enqueue the missing children of one batch of items. Returns how many."""
    sql = "SELECT fanout.restore_children(%(task)s, %(start)s, %(end)s)"
    return int(_value(db, sql, task=task, start=start, end=start + BATCH))


def repair_task(db: Database, task: int) -> str | None:
    """Restore a task's control message, or close it if all its items have ended. Returns its fanout.lack_of."""
    lack: str | None = _value(db, "SELECT fanout.repair_task(%(id)s)", id=task)
    return lack


def clear_batch(db: Database, task: int) -> bool:
    """As tasks.clear_batch, but it does not wait long for the task's row."""
    return bool(_value(db, "SELECT fanout.clear_task(%(task)s)", task=task))


def end_if_stuck(db: Database, task: int, stuck_after: float) -> str | None:
    """Start to force-close a stuck task, or give up its on_finish. Returns why. Clearing does the rest."""
    sql = "SELECT fanout.end_if_stuck(%(task)s, %(after)s)"
    why: str | None = _write(db, sql, {"task": task, "after": stuck_after}, _LONG_READ)[0][0]
    return why


def discard_tasks(db: Database, after: int, cutoff: datetime) -> list[int]:
    """Delete the next few tasks past the id `after` that ended before `cutoff`, and return their ids."""
    rows = _write(db, "SELECT fanout.discard_tasks(%(after)s, %(cutoff)s)", {"after": after, "cutoff": cutoff})
    return [task for (task,) in rows]


def purge_discarded(db: Database) -> bool:
    """Delete one batch of the items, steps and events of deleted tasks. Returns whether there was any."""
    return bool(_value(db, "SELECT fanout.purge_discarded()"))


def discard_messages(db: Database, start: str, cutoff: datetime) -> tuple[int, str | None]:
    """Delete one batch of ordinary messages that ended before `cutoff`. Returns how many, and the last one's id."""
    sql = "SELECT deleted, last_id::text FROM fanout.discard_messages(%(start)s, %(cutoff)s)"
    [(deleted, last)] = _write(db, sql, {"start": start, "cutoff": cutoff}, _LONG_READ)
    return deleted, last


def forget_idle_groups(db: Database, limit: str) -> bool:
    """Delete one batch of what a limit keeps of groups that no longer use it. Returns whether there was any."""
    return bool(_write(db, "SELECT fanout.forget_idle_groups(%(name)s)", {"name": limit})[0][0])


def record(db: Database, report: str) -> None:
    """Store the end of a sweep, with its report as JSON text."""
    db.write(
        """INSERT INTO fanout.sweep (finished_at, report) VALUES (clock_timestamp(), %(report)s)
           ON CONFLICT (only_row) DO UPDATE SET finished_at = clock_timestamp(), report = excluded.report""",
        {"report": report},
    )


def _write(db: Database, sql: str, values: dict[str, Any], deadline: float = 30) -> list[Row]:
    return db.write(_IMPATIENT + sql, values, deadline=deadline)


def _value(db: Database, sql: str, **values: Any) -> Any:
    return _write(db, sql, values)[0][0]
