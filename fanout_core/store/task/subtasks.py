"""Making an item's subtask, and finding it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

import psycopg2

from fanout_core.model.errors import Interrupted
from fanout_core.store.connection.database import Database, Executor
from fanout_core.store.task import tasks
from fanout_core.store.task.spooling import Spool

_ATTACH = "fanout.attach_subtask({}, %(parent)s, %(position)s, %(token)s, %(step)s)"


class Parent(NamedTuple):
    """A claimed item, and the name of its step that holds the subtask's id."""

    parent: int
    position: int
    token: int
    step: str


def create(db: Database, parent: Parent, new: tasks.NewTask, spool: Spool) -> int:
    """Submit the subtask, once however often this is called. Raises Interrupted if the item may not go on."""
    try:
        return _submit(db, parent, new, spool)
    except Interrupted:
        # An earlier call may have made it, and lost its reply.
        known = db.rows(
            "SELECT value FROM fanout.step WHERE (task_id, position, name) = (%(parent)s, %(position)s, %(step)s)",
            parent._asdict(),
        )
        if not known:
            raise
        return int(known[0][0])


def _submit(db: Database, parent: Parent, new: tasks.NewTask, spool: Spool) -> int:
    values = vars(new) | spool.first._asdict() | parent._asdict()
    with _unless_stopped():
        if spool.first.last:
            # A task's first subtask takes back its waiting messages, however many they are.
            return int(
                db.write(f"SELECT {_ATTACH.format('task_id')} FROM {tasks.SUBMISSION}", values, deadline=300)[0][0]
            )
        with db.transaction() as session:
            [(subtask,)] = session.rows(f"SELECT task_id FROM {tasks.SUBMISSION}", values)
            for batch in islice(spool, 1, None):
                tasks.insert_items(session, subtask, batch)
            # The commit goes with it, so that the parent's row is never held for a client.
            session.rows(
                f"SELECT {_ATTACH.format('%(subtask)s')}; COMMIT; BEGIN", parent._asdict() | {"subtask": subtask}
            )
        return int(subtask)


def predates_retry(db: Executor, subtask: int) -> bool:
    return db.rows("SELECT fanout.predates_retry(s) FROM fanout.task s WHERE id = %(id)s", {"id": subtask}) == [(True,)]


def detach(db: Database, parent: Parent, subtask: int) -> None:
    """Cancel a subtask and have its item forget it, if the claim stands."""
    forgotten = db.write(
        """DELETE FROM fanout.step WHERE (task_id, position, name) = (%(parent)s, %(position)s, %(step)s) AND EXISTS (
               SELECT FROM fanout.queue
               WHERE message_id = fanout.message_id(%(parent)s, %(position)s) AND token = %(token)s FOR SHARE)
           RETURNING true""",
        parent._asdict(),
    )
    if forgotten:
        tasks.control(db, subtask, "cancel")


def has_ended(db: Database, subtask: int) -> bool | None:
    """None if there is no such task. After a retry of its parent item, a subtask that had failures is retried."""
    with _unless_stopped():
        ended: bool | None = db.write("SELECT fanout.subtask_ended(%(id)s)", {"id": subtask}, deadline=300)[0][0]
    return ended


def waits_of(db: Executor, task_id: int, position: int) -> tuple[list[str], datetime | None]:
    """An item's subtasks, oldest first, and the end of its sleep."""
    [(subtasks, until)] = db.rows(
        """SELECT ARRAY(
                   SELECT id::text FROM fanout.task WHERE parent_id = %(task)s
                       AND ancestor_positions[cardinality(ancestors)] = %(position)s ORDER BY task.id),
               (SELECT due_at FROM fanout.item WHERE task_id = %(task)s AND position = %(position)s
                    AND state = 'pending' AND sleeping AND due_at > now())""",
        {"task": task_id, "position": position},
    )
    return subtasks, until and until.astimezone(UTC)


@contextmanager
def _unless_stopped() -> Iterator[None]:
    try:
        yield
    except psycopg2.Error as error:
        if error.pgcode == "FAN02":
            raise Interrupted from None
        raise
