"""One sweep: repair what can be repaired, end what is stuck, reclaim what has lapsed, and delete what is old."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.model.parsing import check_seconds
from fanout_core.model.states import TaskState
from fanout_core.store.connection.database import Database
from fanout_core.store.migration import schema
from fanout_core.store.operation import sweeping, workers
from fanout_core.store.task import tasks
from fanout_core.upkeep import retention
from fanout_core.upkeep.report import Report

STUCK_AFTER = 7200.0  # Seconds: twice the longest default timeout, a manager's.

_LOOKS_PER_LEASE = 10
_LONGEST_SILENCE = 0.6  # Of a lease, as for a worker. After more, the others may not have been able to renew either.
_LEASES_TO_WATCH = 3  # A database that will not stay up for one lease in three is left to the next sweep.


def sweep(db: Database, stuck_after: float = STUCK_AFTER, keep_days: float | None = None) -> Report:
    """Make one pass, which is safe beside live workers and other sweeps. `stuck_after` is in seconds.

    It takes a lease longer if it finds one lapsed. It deletes old tasks and messages only if `keep_days` is given.
    """
    stuck_after = check_seconds(stuck_after, "stuck_after")
    keep = retention.period(keep_days)
    schema.checked(db)
    report = Report()
    lapsed, seen_up_for = _watch_lapsed_leases(db)

    # Tasks are judged before the reclaim, which would pass for progress in one whose worker died hours ago.
    for some in sweeping.task_sets(db):
        for task in _needing_care(db, some, stuck_after):
            with _isolated(db, task, report):
                _sweep_task(db, task, stuck_after, report)

    for worker in lapsed.intersection(workers.chores(db, seen_up_for).lapsed):
        if (claims := workers.reclaim(db, worker)) is not None:
            report.reclaimed_workers += 1
            report.reclaimed_claims += claims
    report.reclaimed_claims += sweeping.release_ownerless(db)

    for task in tasks.clearing(db):
        if str(task) not in report.problems:
            with _isolated(db, task, report):
                _clear(db, task)
                report.cleared.append(str(task))

    retention.apply(db, keep, report)
    sweeping.record(db, json.dumps(asdict(report)))
    return report


def _watch_lapsed_leases(db: Database) -> tuple[set[int], float]:
    """The workers that let a whole lease pass while the database was up, and the seconds that it was seen up.

    After an outage every lease has lapsed and every task looks idle. So it also waits if the workers come back: they
    need a moment to claim again.
    """
    leases = sweeping.lapsed_leases(db)
    lapsed = set(leases)
    began = up_since = answered_at = time.monotonic()
    while leases and answered_at - up_since < max(leases.values()):
        if answered_at - began > _LEASES_TO_WATCH * max(leases.values()):
            raise DatabaseUnavailable("the database did not answer steadily for a whole lease, so nothing was swept")
        time.sleep(min(leases.values()) / _LOOKS_PER_LEASE)
        lapsed &= sweeping.lapsed_leases(db).keys()
        registered = sweeping.registered(db)
        if time.monotonic() - answered_at > _LONGEST_SILENCE * min(leases.values()):
            up_since = time.monotonic()
        answered_at = time.monotonic()
        leases = {worker: lease for worker, lease in leases.items() if worker in registered}
    return lapsed, answered_at - up_since


def _needing_care(db: Database, some: list[int], stuck_after: float) -> list[int]:
    """Nearly all tasks are sound, and two statements show that for a whole set."""
    try:
        miscounted = {task for task, seen in sweeping.audits(db, some).items() if seen.counters != seen.rows}
        return sorted(miscounted | sweeping.in_doubt(db, some, stuck_after))
    except Exception:
        sweeping.now(db)  # Raises if the trouble is the database's. Otherwise each task's own turn shows whose it is.
        return some


def _sweep_task(db: Database, task: int, stuck_after: float, report: Report) -> None:
    seen = sweeping.audit(db, task)
    if seen and not seen.closed and seen.rows.items < seen.counters.items:
        for start in range(0, seen.counters.items, sweeping.BATCH):
            report.lost_items += sweeping.replace_lost_items(db, task, start)
        seen = sweeping.audit(db, task)
    if seen is None:
        return
    if seen.counters != seen.rows and seen.counters.items == seen.rows.items and sweeping.store_counts(db, task, seen):
        report.recounted.append(str(task))

    if seen.state in (TaskState.PROCESSING, TaskState.CANCELLING):
        for start in range(0, seen.dispatched, sweeping.BATCH):
            report.restored_messages += sweeping.restore_children(db, task, start)
    if (lack := sweeping.repair_task(db, task)) == "close":
        report.closed.append(str(task))
    elif lack:
        report.restored_messages += 1

    if why := sweeping.end_if_stuck(db, task, stuck_after):
        (report.abandoned_on_finish if seen.closed else report.force_closed)[str(task)] = why
        _clear(db, task)


def _clear(db: Database, task: int) -> None:
    while sweeping.clear_batch(db, task):
        pass


@contextmanager
def _isolated(db: Database, task: int, report: Report) -> Iterator[None]:
    """One task that is locked or damaged must not keep the others from being swept."""
    try:
        yield
    except Exception as error:
        sweeping.now(db)  # Raises if the trouble is the database's, not the task's.
        report.problems[str(task)] = str(error).strip().partition("\n")[0]
