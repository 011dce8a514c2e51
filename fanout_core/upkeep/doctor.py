"""Checks of a deployment that change nothing. Each finding says what to do."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby

from fanout_core.model.errors import FanoutError, SchemaTooNew
from fanout_core.model.words import counted
from fanout_core.store.connection import connecting
from fanout_core.store.connection.database import Database
from fanout_core.store.migration import schema
from fanout_core.store.operation import diagnosis, overview, sweeping

OLD_TRANSACTION = 300.0  # Seconds. A busy queue leaves hundreds of thousands of dead rows in that time.
_OLD_IN_WRITES = 100_000  # The same, in transactions begun since, for a session whose start this role may not see.
_SWEEP_OVERDUE = 3600.0  # Seconds: half the time after which a task counts as stuck.

_STALL_ADVICE = {
    "too_many_connections": "Raise max_connections or the role's CONNECTION LIMIT, or run fewer processes.",
    "disk_full": "Give the database more disk. Finished items wait in the workers, so do not restart those.",
    "no_connection": "Check that the server accepts new connections from there.",
    "no_reply": "Look in pg_stat_activity for a lock that it waits for, and check the network.",
    "schema": "Run the fanout-core that migrated this database.",
}


class Level(StrEnum):
    """A fault keeps work from running or being counted now. A warning may be as intended."""

    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """`advice` is None only at the level `ok`."""

    check: str
    level: Level
    message: str
    advice: str | None = None


def diagnose(db: Database, old_transaction: float = OLD_TRANSACTION) -> list[Finding]:
    """Run every check that the connection and the schema allow. `old_transaction` is in seconds."""
    findings = [_connection(db)]
    if findings[-1].level is Level.OK:
        findings.append(_schema(db))
    if findings[-1].level is not Level.FAULT:
        findings += [*_workers(db), *_queues(db), *_full_workers(db), *_limits(db), _sweeper(db)]
        findings += [*_counters(db), *_transactions(db, old_transaction)]
    return findings


def _connection(db: Database) -> Finding:
    try:
        version, writable = diagnosis.server(db)
    except FanoutError as error:
        advice = "Check FANOUT_DATABASE_URL, and that the server runs and accepts this role from here."
        if connecting.stall_from(error).cause == "too_many_connections":
            advice = _STALL_ADVICE["too_many_connections"]
        return Finding("connection", Level.FAULT, str(error), advice)
    if not writable:
        advice = "Point FANOUT_DATABASE_URL at the primary, with a role that may write."
        return Finding("connection", Level.FAULT, "the connection is read-only", advice)
    return Finding("connection", Level.OK, f"PostgreSQL {version}")


def _schema(db: Database) -> Finding:
    try:
        schema.check(db)
    except SchemaTooNew as error:
        return Finding("schema", Level.FAULT, str(error), "Install the fanout-core that migrated this database.")
    except FanoutError as error:
        advice = "Run `fanout migrate` as the schema's owner, and let this role use the schema `fanout`."
        return Finding("schema", Level.FAULT, str(error), advice)
    revision = f"revision {schema.stored_revision(db)}"
    if schema.has_backlog(db):
        advice = "Run `fanout migrate`, unless it is still running."
        return Finding("schema", Level.WARNING, f"{revision}, with indexes left to build", advice)
    return Finding("schema", Level.OK, revision)


def _workers(db: Database) -> Iterator[Finding]:
    live, lapsed = overview.workers(db), diagnosis.lapsed_workers(db)
    if serving := [each for each in live if each.task is None]:
        releases = Counter(f"version {each.version} (schema revision {each.revision})" for each in serving)
        listed = ", ".join(f"{number} of {release}" for release, number in sorted(releases.items()))
        message = f"{counted(len(serving), 'live worker')}: {listed}"
        if len(releases) > 1:
            advice = "Replace the older workers. `fanout workers` shows which is which."
            yield Finding("workers", Level.WARNING, message, advice)
        else:
            yield Finding("workers", Level.OK, message)
    else:
        advice = "Start one with `fanout worker`, unless they are scaled to zero on purpose."
        yield Finding("workers", Level.WARNING, "no live worker", advice)
    for each in live:
        if each.stall:
            message = f"the worker on {each.host} (pid {each.pid}) is stalled: {each.stall}"
            advice = _STALL_ADVICE.get(each.stall_cause or "", "Read that worker's log.")
            yield Finding("workers", Level.FAULT, message, advice)
    if lapsed:
        advice = "A live worker or `fanout sweep` takes back the work. Look for a kill, or for lack of memory."
        yield Finding("workers", Level.WARNING, f"the lease of {counted(lapsed, 'worker')} has lapsed", advice)


def _queues(db: Database) -> Iterator[Finding]:
    unserved = diagnosis.unserved(db)
    for (queue, served), actors in groupby(unserved, lambda each: (each.queue, each.queue_served)):
        names = ", ".join(each.actor for each in actors)
        if served:
            message = f"the queue {queue} has work for {names}, which none of its workers knows"
            advice = "Start a worker whose --app declares that, or cancel the tasks."
        else:
            message = f"the queue {queue} has work for {names}, and no live worker"
            advice = f"Start one with `fanout worker --queues {queue}`."
        yield Finding("queues", Level.FAULT, message, advice)
    if not unserved:
        yield Finding("queues", Level.OK, "no work lacks a worker")


def _full_workers(db: Database) -> Iterator[Finding]:
    """Queues whose cap would let more items run than their workers can."""
    for queue in overview.queues(db):
        if queue.ready and queue.concurrency and 0 < queue.places <= queue.running < queue.concurrency:
            bound = f"the cap of the queue {queue.name} is {queue.concurrency:,}"
            message = f"{bound}, and its workers can run only {counted(queue.places, 'item')} at once"
            more = "per_process" if queue.per_process else "--threads"
            yield Finding("capacity", Level.WARNING, message, f"To go faster, add workers or raise {more}.")


def _limits(db: Database) -> Iterator[Finding]:
    for limit in overview.limits(db):
        if limit.held or limit.outage:
            advice = f"Check the provider. Calls go on once it answers, or after `fanout limits reopen {limit.name}`."
            yield Finding("limits", Level.WARNING, f"the limit {limit.troubles()[0]}", advice)


def _sweeper(db: Database) -> Finding:
    advice = "Run `fanout sweep` every few minutes. On Kubernetes, check its CronJob."
    if (last := diagnosis.last_sweep(db)) is None:
        return Finding("sweeper", Level.WARNING, "it has never run", advice)
    seconds, problems = last
    message = f"it last ran {_span(seconds)} ago"
    if problems:
        message += f", and could not sweep {counted(problems, 'task')}"
        return Finding("sweeper", Level.FAULT, message, "Run `fanout sweep`, which names each one with its error.")
    if seconds > _SWEEP_OVERDUE:
        return Finding("sweeper", Level.WARNING, message, advice)
    return Finding("sweeper", Level.OK, message)


def _counters(db: Database) -> Iterator[Finding]:
    tasks, sound = 0, True
    for task, seen in (each for some in sweeping.task_sets(db) for each in sweeping.audits(db, some).items()):
        tasks += 1
        if seen.counters == seen.rows:
            continue
        sound = False
        differences = "; ".join(
            f"{name}: {counter:,} counted, {rows:,} in its rows"
            for name, counter, rows in zip(seen.rows._fields, seen.counters, seen.rows, strict=True)
            if counter != rows
        )
        ended = seen.rows.succeeded + seen.rows.failed + seen.rows.cancelled
        if seen.closed and not ended == seen.rows.items == seen.counters.items:
            advice = "Its rows were changed outside Fanout. Restore them from a backup, or submit the task again."
        else:
            advice = "Run `fanout sweep`. If the task is busy, pause it first."
        yield Finding("counters", Level.FAULT, f"task {task} differs from its rows ({differences})", advice)
    if sound:
        yield Finding("counters", Level.OK, f"they equal the rows in {counted(tasks, 'task')}")


def _transactions(db: Database, older_than: float) -> Iterator[Finding]:
    old = diagnosis.old_transactions(db, older_than, _OLD_IN_WRITES)
    for pid, name, seconds in old:
        age = f"over {_OLD_IN_WRITES:,} later transactions" if seconds is None else _span(seconds)
        if pid is None:
            who, remedy = f"the prepared transaction {name}", f"COMMIT PREPARED {name} or ROLLBACK PREPARED {name}"
        else:
            who, remedy = f"a transaction of process {pid} ({name})", f"SELECT pg_terminate_backend({pid})"
        message = f"{who} has been open for {age}, and keeps vacuum from cleaning the queue"
        yield Finding("transactions", Level.FAULT, message, f"Have its owner end it, or run: {remedy}")
    if not old:
        yield Finding("transactions", Level.OK, f"none is older than {_span(older_than)}")


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.0f} hours"
