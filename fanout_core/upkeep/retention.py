"""Deleting old tasks, messages and uploads, in small batches."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from fanout_core.api.submission import uploading
from fanout_core.model.errors import InvalidInput
from fanout_core.store.connection.database import Database
from fanout_core.store.operation import configuration, sweeping
from fanout_core.store.run import steps
from fanout_core.store.task import schedules
from fanout_core.upkeep.report import Report

MAX_DAYS = 36500  # More is a mistake of units.
BUDGET = 120.0  # Seconds in one sweep, so that years of history do not hold up the next sweep's repairs.


def period(keep_days: float | None) -> timedelta | None:
    """How long to keep what has ended, or None for ever. Raises InvalidInput."""
    if keep_days is None:
        return None
    if isinstance(keep_days, bool) or not isinstance(keep_days, int | float) or not 0 <= keep_days <= MAX_DAYS:
        raise InvalidInput(f"keep_days must be a number from 0 to {MAX_DAYS:,}, not {keep_days!r:.60}", "keep_days")
    return timedelta(days=keep_days)


def apply(db: Database, keep: timedelta | None, report: Report) -> None:
    """Delete what ended more than `keep` ago. Even with None, finish any deletion that an earlier sweep began."""
    give_up_at = time.monotonic() + BUDGET
    for _ in _batches(db, None if keep is None else sweeping.now(db) - keep, report):
        if time.monotonic() > give_up_at:
            report.more_to_delete = True
            return


def _batches(db: Database, cutoff: datetime | None, report: Report) -> Iterator[None]:
    """Yields after each batch."""
    yield from _purge(db)
    for limit in configuration.names(db, "limit"):
        while sweeping.forget_idle_groups(db, limit):
            yield
    schedules.forget_removed(db)
    while expired := steps.drop_expired(db):
        report.expired_steps += expired
        yield
    if cutoff is not None:
        yield from _discard(db, cutoff, report)
    for problem in uploading.remove_unused(db):
        if problem is None:
            report.deleted_uploads += 1
        elif problem not in report.upload_problems:
            report.upload_problems.append(problem)
        yield


def _discard(db: Database, cutoff: datetime, report: Report) -> Iterator[None]:
    after = 0
    while discarded := sweeping.discard_tasks(db, after, cutoff):
        report.deleted_tasks += len(discarded)
        after = max(discarded)
        yield from _purge(db)
    start: str | None = sweeping.FIRST_MESSAGE_ID
    while start:
        deleted, start = sweeping.discard_messages(db, start, cutoff)
        report.deleted_messages += deleted
        if deleted:
            yield


def _purge(db: Database) -> Iterator[None]:
    while sweeping.purge_discarded(db):
        yield
