"""Ordinary Dramatiq actors' messages and results."""

from collections.abc import Sequence
from typing import NamedTuple

from fanout_core.store.connection.arrays import columns, plain, texts
from fanout_core.store.connection.caller_transaction import CallerTransaction
from fanout_core.store.connection.database import Database, Executor


class NewMessage(NamedTuple):
    id: str
    queue: str
    actor: str
    priority: int
    encoded: str


def enqueue(db: Database | CallerTransaction, messages: Sequence[NewMessage], delay: float) -> None:
    """Store the messages whose ids are new, due in `delay` seconds."""
    db.write(
        "SELECT fanout.enqueue(%(ids)s, %(queues)s, %(actors)s, %(priorities)s, %(messages)s, %(delay)s)",
        columns(messages, ids=texts, queues=texts, actors=texts, priorities=plain, messages=texts) | {"delay": delay},
    )


def flush(db: Database, queue: str) -> None:
    """Delete a queue's messages that are neither running nor part of a task."""
    db.write(
        "DELETE FROM fanout.queue WHERE queue_name = %(queue)s AND task_id IS NULL AND owner IS NULL", {"queue": queue}
    )


def any_unfinished(db: Executor, queue: str) -> bool:
    return bool(
        db.rows(
            """SELECT 1 FROM fanout.queue WHERE queue_name = %(queue)s
                   AND (state = 'queued' AND due_at IS NULL OR due_at IS NOT NULL OR owner IS NOT NULL) LIMIT 1""",
            {"queue": queue},
        )
    )


def store_result(db: Database, message_id: str, token: int, result: str, keep_seconds: float) -> None:
    """Store an actor's result in its message's row, if the claim stands.

    Dramatiq stores an exception after rejecting its message, which may have been settled by then.
    """
    db.write(
        """UPDATE fanout.queue SET result = %(result)s, result_ttl = clock_timestamp() + fanout.seconds(%(keep)s)
           WHERE message_id = %(id)s AND (token = %(token)s OR state = 'rejected')""",
        {"id": message_id, "token": token, "result": result, "keep": keep_seconds},
    )


def load_result(db: Executor, message_id: str) -> str | None:
    rows = db.rows(
        "SELECT result::text FROM fanout.queue WHERE message_id = %(id)s AND result_ttl > clock_timestamp()",
        {"id": message_id},
    )
    return rows[0][0] if rows else None
