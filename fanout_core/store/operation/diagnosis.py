"""What `fanout doctor` reads. None of it takes a lock."""

from typing import NamedTuple

from fanout_core.store.connection.database import Executor


class Unserved(NamedTuple):
    """An actor with work that is due. `queue_served` says that its queue has live workers, which lack it."""

    queue: str
    actor: str
    queue_served: bool


class OldTransaction(NamedTuple):
    """A session has a `pid`; a prepared transaction has none. `seconds` is None where the role may not see it."""

    pid: int | None
    name: str
    seconds: float | None


def server(db: Executor) -> tuple[str, bool]:
    """The server's version, and whether this connection can write."""
    [(version, writable)] = db.rows(
        "SELECT split_part(current_setting('server_version'), ' ', 1), current_setting('transaction_read_only') = 'off'"
    )
    return version, writable


def lapsed_workers(db: Executor) -> int:
    """How many workers have let their lease lapse."""
    count: int = db.rows("SELECT count(*) FROM fanout.worker WHERE expires_at <= now()")[0][0]
    return count


def unserved(db: Executor) -> list[Unserved]:
    """The actors that have work and no live worker."""
    # The recursion steps from one actor to the next in the index, so a backlog is not read.
    rows = db.rows(
        """WITH RECURSIVE ready(queue_name, actor_name) AS (
               VALUES (''::text, ''::text)
               UNION ALL
               SELECT next.* FROM ready r, LATERAL (
                   SELECT q.queue_name, q.actor_name FROM fanout.queue q
                   WHERE state = 'queued' AND due_at IS NULL
                       AND (q.queue_name, q.actor_name) > (r.queue_name, r.actor_name)
                   ORDER BY 1, 2 LIMIT 1) next
           ), work AS (
               SELECT * FROM ready WHERE queue_name <> ''
               UNION SELECT queue_name, actor_name FROM fanout.queue WHERE due_at <= now()
               UNION SELECT queue_name, actor_name FROM fanout.queue WHERE owner IS NOT NULL
           ), live AS (SELECT * FROM fanout.worker WHERE expires_at > now())
           SELECT queue_name, actor_name, EXISTS (SELECT FROM live WHERE queue_name = ANY (queues)) FROM work
           WHERE NOT EXISTS (SELECT FROM live WHERE queue_name = ANY (queues) AND actors ? actor_name)
               AND actor_name !~ '^~'
               AND (
                   SELECT bool_and(EXISTS (
                       SELECT FROM fanout.worker w
                       WHERE w.task_id IS NOT NULL AND w.expires_at > now() AND fanout.serves(w, t)))
                   FROM fanout.task t
                   WHERE t.queue = queue_name AND t.job = split_part(actor_name, '.', 1)
                       AND (t.closed_at IS NULL OR t.finishing) AND t.state <> 'paused'
               ) IS NOT TRUE
           ORDER BY 1, 2"""
    )
    return [Unserved(*row) for row in rows]


def last_sweep(db: Executor) -> tuple[float, int] | None:
    """The seconds since the last sweep ended and how many problems it met, or None if there has been none."""
    rows = db.rows(
        """SELECT date_part('epoch', clock_timestamp() - finished_at),
               (SELECT count(*) FROM json_object_keys(report -> 'problems'))
           FROM fanout.sweep"""
    )
    return (rows[0][0], rows[0][1]) if rows else None


def old_transactions(db: Executor, seconds: float, writes: int) -> list[OldTransaction]:
    """Those that keep vacuum from this database's dead rows, and are `seconds` or `writes` transaction ids old."""
    # One that has written holds back every database on the server. A query's text is left out: it can hold secrets.
    rows = db.rows(
        """SELECT pid, concat_ws(', ', 'role ' || usename, 'database ' || datname, nullif(application_name, '')),
               date_part('epoch', now() - xact_start)
           FROM pg_stat_activity
           WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
               AND (backend_xid IS NOT NULL
                   OR (backend_xmin IS NOT NULL AND coalesce(datname = current_database(), true)))
               AND (xact_start < now() - fanout.seconds(%(seconds)s)
                   OR (xact_start IS NULL AND greatest(age(backend_xid), age(backend_xmin)) > %(writes)s))
           UNION ALL
           SELECT NULL, quote_literal(gid), date_part('epoch', now() - prepared) FROM pg_prepared_xacts
           WHERE prepared < now() - fanout.seconds(%(seconds)s)
           ORDER BY 3 DESC""",
        {"seconds": seconds, "writes": writes},
    )
    return [OldTransaction(*row) for row in rows]
