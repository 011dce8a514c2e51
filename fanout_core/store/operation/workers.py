"""Workers' leases and declarations, and the claims of workers and processes that are gone."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import NamedTuple

from fanout_core.model.catalog import JobInfo
from fanout_core.model.stall import Stall
from fanout_core.model.version import VERSION
from fanout_core.store.connection import arrays
from fanout_core.store.connection.database import BY_INDEX, Database, Executor
from fanout_core.store.migration import schema

# Claims walk past the index entries of settled messages, and autovacuum looks only once a minute.
_DEAD_ROWS_TO_VACUUM = 30_000


@dataclass(frozen=True)
class Declaration:
    """One bound of a queue or limit. None is "not set", and infinity is "no bound"."""

    kind: str
    name: str
    deployed: bool
    concurrency: float | None
    rate: float | None
    period: float | None
    per_group: int | None = None  # For a limit, 1 if each group has it to itself.
    per_process: int | None = None


@dataclass(frozen=True)
class WorkerInfo:
    """`actors` gives each one's timeout, and `lease` its length, in seconds. With a `task`, it serves no other."""

    host: str
    pid: int
    queues: list[str]
    actors: dict[str, float | None]
    processes: int
    threads: int
    lease: float
    declarations: list[Declaration]
    jobs: list[JobInfo]
    task: int | None = None
    unavailable: dict[str, dict[str, str]] | None = None  # By job and param.


class HeldClaim(NamedTuple):
    message_id: str
    token: int
    task_id: int | None
    position: int | None
    actor: str
    attempt: int
    batch_size: int | None
    leader: int | None


class Renewal(NamedTuple):
    """The schema's revision, the worker's processes on record, and whether they claimed anything before `cutoff`."""

    revision: str | None
    processes: list[int]
    cutoff: datetime  # A lease ago.
    has_old_claims: bool


class Chores(NamedTuple):
    """Workers whose lease has lapsed, tasks that need clearing, and whether the queue needs a vacuum."""

    lapsed: list[int]
    clearing: list[int]
    bloated: bool


def register(db: Database, worker: int, info: WorkerInfo) -> None:
    """Start a lease, and bring the worker's caps, limits and jobs into force."""
    db.write("SELECT fanout.register_worker(%(id)s, %(info)s)", {"id": worker, "info": _described(info)})


def declare(db: Database, worker: int, info: WorkerInfo) -> None:
    """Add what a registered worker has declared since."""
    db.write("SELECT fanout.declare_worker(%(id)s, %(info)s)", {"id": worker, "info": _described(info)})


def _described(info: WorkerInfo) -> str:
    described = asdict(info, dict_factory=lambda pairs: {k: "Infinity" if v == math.inf else v for k, v in pairs})
    return json.dumps(described | {"version": VERSION, "revision": schema.REVISION})


def renew(db: Database, worker: int, draining: bool, deadline: float, stall: Stall | None = None) -> Renewal | None:
    """Extend a lease, and record how the worker stands. Returns None if it has been reclaimed."""
    cause, message = stall or (None, None)
    rows = db.write(
        """WITH renewed AS (
               UPDATE fanout.worker
               SET expires_at = clock_timestamp() + lease, draining = %(draining)s,
                   stall_cause = %(cause)s, stall = %(stall)s
               WHERE id = %(id)s
               RETURNING ARRAY(SELECT id FROM fanout.process WHERE worker_id = %(id)s) AS processes,
                   clock_timestamp() - lease AS cutoff)
           SELECT (SELECT max(version_num) FROM fanout.alembic_version), processes, cutoff,
               EXISTS (SELECT FROM fanout.old_claims(processes, cutoff))
           FROM renewed""",
        {"id": worker, "draining": draining, "cause": cause, "stall": message},
        deadline=deadline,
    )
    return Renewal(*rows[0]) if rows else None


def release_unheld(
    db: Database, worker: int, renewal: Renewal, started: Mapping[int, Collection[int]], deadline: float
) -> None:
    """Hand back, free of charge, what the database takes the worker's processes to hold and they do not.

    `started` has the tokens of each live process, and must have been read after the renewal. No claim starts when it
    is a lease old, so however late this runs, it cannot reach one that has started since.
    """
    ended = [process for process in renewal.processes if process not in started]
    if ended or renewal.has_old_claims:
        db.write(
            "SELECT fanout.release_unheld(%(worker)s, %(ended)s, %(live)s, %(tokens)s, %(cutoff)s)",
            {
                "worker": worker,
                "ended": arrays.plain(ended),
                "live": arrays.plain(list(started)),
                "tokens": arrays.plain([token for tokens in started.values() for token in tokens]),
                "cutoff": renewal.cutoff,
            },
            deadline=deadline,
        )


def chores(db: Executor, seen_up_for: float) -> Chores:
    """A lease counts as lapsed only for a caller that has seen the database up for the whole of one."""
    [row] = db.rows(
        """SELECT
               ARRAY(SELECT id FROM fanout.worker
                     WHERE expires_at < clock_timestamp() AND lease <= fanout.seconds(%(up)s)
                         AND lease <= clock_timestamp() - pg_postmaster_start_time()),
               ARRAY(SELECT id FROM fanout.task WHERE clearing),
               pg_stat_get_dead_tuples(oid) > %(dead)s + pg_stat_get_live_tuples(oid) / 10
                   AND (pg_stat_get_last_vacuum_time(oid) > clock_timestamp() - interval '2 s') IS NOT TRUE
                   AND pg_has_role(relowner, 'USAGE')
           FROM pg_class WHERE oid = 'fanout.queue'::regclass""",
        {"up": seen_up_for, "dead": _DEAD_ROWS_TO_VACUUM},
    )
    return Chores(*row)


def vacuum_queue(db: Database) -> None:
    """Does nothing if a vacuum is under way. Like autovacuum, it takes one process of the server and no more."""
    db.rows("VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, PARALLEL 0) fanout.queue", deadline=600)


def reclaim(db: Database, worker: int) -> int | None:
    """Remove a worker if its lease is still lapsed. Returns how many claims it held, each of which counts a death."""
    held: int | None = db.write("SELECT fanout.remove_worker(%(id)s, true)", {"id": worker})[0][0]
    return held


def leave(db: Database, worker: int) -> None:
    """End a lease, and hand back any claims free of charge."""
    db.write("SELECT fanout.remove_worker(%(id)s, false)", {"id": worker}, deadline=3)


def claims_of(db: Executor, process: int) -> list[HeldClaim]:
    rows = db.rows(
        f"""{BY_INDEX} SELECT message_id::text, token, task_id, position, actor_name, attempt, batch_size, leader
           FROM fanout.queue WHERE owner = %(id)s""",
        {"id": process},
    )
    return [HeldClaim(*row) for row in rows]


def suspect(db: Database, process: int, tokens: Collection[int]) -> None:
    """Have these claims' messages run alone after their next death, even if it is their first."""
    db.write(
        f"""{BY_INDEX} UPDATE fanout.queue SET crowd = least(crowd, 2) WHERE message_id IN (
               SELECT message_id FROM fanout.queue
               WHERE owner = %(process)s AND token = ANY (%(tokens)s) FOR UPDATE SKIP LOCKED)""",
        {"process": process, "tokens": arrays.plain(tokens)},
    )


def remove_process(db: Database, worker: int, process: int) -> None:
    """Hand back, free of charge, all that an ended process still holds."""
    db.write("SELECT fanout.remove_process(%(worker)s, %(process)s)", {"worker": worker, "process": process})


def known_jobs(db: Executor) -> dict[str, JobInfo]:
    """Every job that a worker has ever declared."""
    rows = db.rows(
        """SELECT name, queue, has_items, has_finish, params_schema::text, has_on_item, files, economy
           FROM fanout.job ORDER BY name"""
    )
    return {row[0]: replace(JobInfo(*row), economy=economy) for *row, economy in rows}


def unavailable(db: Executor) -> dict[str, dict[str, str]]:
    """By job, the params that none of its live workers can serve, each with why."""
    rows = db.rows(
        """SELECT job, array_agg(coalesce(unavailable -> job, '{}'))
           FROM fanout.worker, jsonb_each_text(job_queues) j(job, queue)
           WHERE expires_at > now() AND NOT draining AND queue = ANY (queues) GROUP BY job"""
    )
    return {
        job: {name: why for name, why in said[0].items() if all(name in each for each in said)} for job, said in rows
    }
