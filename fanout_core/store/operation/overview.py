"""How queues, limits and workers stand. Every reading is cheap whatever the backlog, and takes no lock."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from fanout_core.model.stall import StallCause
from fanout_core.model.values import HoldReason
from fanout_core.store.connection.database import Executor
from fanout_core.store.operation.limit_status import KeyStatus, Outage, to_key_status

GROUPS_SHOWN = 20

# "stored": no worker declares it now, so its last value stands. "default": no worker has declared it yet.
Source = Literal["operator", "deployment", "code", "stored", "default"]


@dataclass(frozen=True)
class QueueStatus:
    """A queue's cap and load. Durations are seconds."""

    name: str
    concurrency: int | None  # None is no cap.
    source: Source
    ready: int  # Items and ordinary messages that are due and unclaimed.
    delayed: int  # In backoff, sent with a delay, asleep, or waiting for a subtask.
    running: int  # Claims that count against the cap, those of a lost worker included.
    control: int  # Managers and on_finish, due or running.
    items_left: int  # Items with no outcome yet, in tasks that are neither paused nor ending.
    demand: int  # Threads that it could keep busy now. `per_process` items count as one process's threads.
    oldest_wait: float  # Of the work that is due; 0 if there is none.
    stalled_for: float  # How long due work has waited with no item claimed.
    workers: int  # Live, and not draining.
    threads: int  # Of those workers, which may serve other queues too.
    places: int  # How many of its items those workers can run at once: their threads, or `per_process` in each process.
    per_process: int | None
    per_group: int | None


@dataclass(frozen=True)
class LimitStatus:
    """A limit's bounds and use. It allows `rate` units in each `period` seconds. None is no bound.

    With `per_group`, the bounds are each group's. Then `running`, `waiting` and `spent` are sums, and the fields from
    `held` to `message` are those of the group that is worst off, as are `rate_used` and `shut_for`.
    """

    name: str
    concurrency: int | None
    source: Source
    rate: float | None
    period: float | None
    rate_source: Source
    running: int  # Handlers that hold it.
    waiting: int
    rate_used: float  # Units granted in the last period.
    spent: float  # Units ever granted while it had a rate.
    shut_for: float  # Seconds left of a provider's Retry-After.
    per_group: bool
    held: HoldReason | None
    outage: Outage | None
    found_rate: float | None  # Units in a second, if 429s have lowered the pace.
    message: str | None  # What holds or slows it, for people.
    held_by: dict[HoldReason, int]  # 1 or 0 for each reason or, with `per_group`, how many groups it holds.
    active_groups: int  # Those that are held, or have used it in the last minute.
    troubled_groups: int  # Those of them that are held, down or slowed.
    groups: list[KeyStatus]  # The worst of those, up to GROUPS_SHOWN.

    def troubles(self) -> list[str]:
        """A line for what holds or slows it, or one for each of `groups` and one for the rest."""
        if not self.groups:
            return [f"{self.name} is {self.message}"] if self.message else []
        lines = [f"{self.name}, for {each.owner}, is {each.message}" for each in self.groups]
        more = self.troubled_groups - len(self.groups)
        return [*lines, f"{self.name} is held or slowed for {more:,} more of its groups"] if more else lines


@dataclass(frozen=True)
class WorkerStatus:
    """A worker that holds its lease. `threads` is for each process, and `running` counts its claims, a batch as one."""

    id: str
    host: str
    pid: int
    queues: list[str]
    processes: int
    threads: int
    running: int
    draining: bool
    started_at: datetime
    version: str  # Of its fanout-core.
    revision: str  # The newest schema revision that it knows.
    stall: str | None  # Why it cannot do its work, if it cannot.
    stall_cause: StallCause | None
    places: int  # How many items it can run at once: on its threads, and for its queues with `per_process`.
    task: str | None  # The one task that it serves, if it is a script's or `fanout run`'s. Then it has no queues.


@dataclass(frozen=True)
class Upkeep:
    """Workers whose lease was reclaimed, the claims that they held, and when the last sweep ended."""

    reclaimed_workers: int
    reclaimed_claims: int
    swept_at: datetime | None


def _source(column: str) -> str:
    return f"""CASE WHEN a.name IS NULL THEN 'default' WHEN a.operator_{column} IS NOT NULL THEN 'operator' ELSE (
        SELECT CASE bool_or(d.deployed) WHEN true THEN 'deployment' WHEN false THEN 'code' ELSE 'stored' END
        FROM fanout.declaration d WHERE d.kind = a.kind AND d.name = a.name AND d.{column} IS NOT NULL) END"""


def queues(db: Executor) -> list[QueueStatus]:
    """Every queue that is declared or has work, by name."""
    rows = db.rows(
        f"""SELECT q.name, nullif(l.cap, 'infinity')::bigint, {_source("concurrency")},
                l.ready, l.delayed, l.running, l.control, l.items_left, l.demand, l.oldest_wait, l.stalled_for, w.*,
                a.per_process, a.per_group
            FROM unnest(ARRAY(SELECT fanout.queue_names())) q(name)
                LEFT JOIN fanout.allowance a ON a.kind = 'queue' AND a.name = q.name,
                fanout.queue_load(q.name) l,
                LATERAL (
                    SELECT count(*), coalesce(sum(processes * threads), 0), coalesce(sum(processes * coalesce((
                        SELECT max(per_process) FROM fanout.declaration d
                        WHERE d.worker_id = worker.id AND d.kind = 'queue' AND d.name = q.name), threads)), 0)
                    FROM fanout.worker
                    WHERE q.name = ANY (queues) AND expires_at > statement_timestamp() AND NOT draining) w
            ORDER BY q.name"""
    )
    return [QueueStatus(*row) for row in rows]


def limits(db: Executor) -> list[LimitStatus]:
    """Every limit that a worker has ever declared, by name."""
    rows = db.rows(
        f"""SELECT a.name, nullif(a.concurrency, 'infinity')::bigint, {_source("concurrency")},
                nullif(a.rate, 'infinity'), CASE WHEN a.rate < 'infinity' THEN a.period END, {_source("rate")},
                a.per_group IS NOT NULL, to_json(fanout.limit_use(a, {GROUPS_SHOWN}))
            FROM fanout.allowance a WHERE a.kind = 'limit' ORDER BY a.name"""
    )
    found = []
    for *bounds, per_group, use in rows:
        troubled = [to_key_status(each) for each in use.pop("troubled")]
        use |= {name: getattr(troubled[0], name) if troubled else None for name in ("held", "outage", "message")}
        use |= {"per_group": per_group, "groups": [each for each in troubled if each.owner]}
        found.append(LimitStatus(*bounds, **use))
    return found


def workers(db: Executor) -> list[WorkerStatus]:
    """The workers that hold their lease, oldest first."""
    rows = db.rows(
        """SELECT w.id::text, w.host, w.pid, w.queues, w.processes, w.threads, coalesce(c.number, 0), w.draining,
               w.started_at, w.version, w.revision, w.stall, w.stall_cause,
               w.processes * (w.threads + (
                   SELECT coalesce(sum(per_process), 0) FROM fanout.declaration WHERE worker_id = w.id)),
               w.task_id::text
           FROM fanout.worker w LEFT JOIN fanout.count_claims() c ON c.worker = w.id
           WHERE w.expires_at > statement_timestamp() ORDER BY w.started_at, w.id"""
    )
    return [WorkerStatus(*row) for row in rows]


def task_counts(db: Executor) -> dict[tuple[str, str], int]:
    """By queue and state: every open task, and the newest 100,000 of those that closed in the last 24 hours."""
    return {(queue, state): number for queue, state, number in db.rows("SELECT * FROM fanout.count_tasks()")}


def job_spending(db: Executor) -> dict[tuple[str, str], float]:
    """By job and name, all that has been spent since the schema was created."""
    return {
        (job, name): amount
        for job, name, amount in db.rows("SELECT job, name, amount::float8 FROM fanout.job_spending")
    }


def open_batches(db: Executor) -> dict[str, tuple[int, int, float]]:
    """By provider: its batches that are out under economy, their calls, and the age of the oldest in seconds."""
    rows = db.rows(
        """SELECT kind::json ->> 'provider', count(*), sum(calls), date_part('epoch', now() - min(created_at))
           FROM fanout.provider_order WHERE NOT collected GROUP BY 1"""
    )
    return {row[0]: row[1:] for row in rows}


def upkeep(db: Executor) -> Upkeep:
    """The totals are since the schema was created."""
    [row] = db.rows(
        """SELECT coalesce((SELECT value FROM fanout.counter WHERE name = 'reclaimed_workers'), 0),
               coalesce((SELECT value FROM fanout.counter WHERE name = 'reclaimed_claims'), 0),
               (SELECT max(finished_at) FROM fanout.sweep)"""
    )
    return Upkeep(*row)
