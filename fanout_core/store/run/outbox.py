"""The outcomes that wait for a job's `on_item`, and the transactions in which it takes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from psycopg2.extensions import connection

from fanout_core.model.errors import DatabaseUnavailable, Misuse
from fanout_core.model.values import ItemRecord
from fanout_core.store.connection import connecting
from fanout_core.store.connection.database import Database
from fanout_core.store.task import items

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

_PAGE = 200
_PAGE_BYTES = 4 * 1024 * 1024

# It comes after the hook, so nothing is locked while that runs. The commit need not wait for the disk: a crash loses
# both writes or neither, and the task is done only after a later commit that does wait.
_TAKE = """SET LOCAL synchronous_commit = off; SET LOCAL idle_in_transaction_session_timeout = '8s';
    DELETE FROM fanout.outbox WHERE task_id = %s AND id = %s"""


class Entry(NamedTuple):
    id: int
    failures: int
    record: ItemRecord


def due(db: Database, task_id: int) -> list[Entry]:
    """The next outcomes to hand over, in order."""
    rows = db.rows(
        f"""SELECT id, failures, key, data, state, result, error, attempts, position,
                CASE WHEN state <> 'succeeded' THEN previous_result END, correction, {items.EXTRA_COLUMNS}
            FROM (
                SELECT o.*, i.key, i.data, i.previous_result, i.correction, n,
                    sum(i.result_bytes + fanout.data_size(i.data_bytes, i.data))
                        OVER (ORDER BY n ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
                FROM fanout.outbox_rows(%(task)s, {_PAGE}) WITH ORDINALITY r(id, due_at, n),
                    LATERAL (SELECT * FROM fanout.outbox WHERE task_id = %(task)s AND id = r.id LIMIT 1) o,
                    LATERAL (SELECT * FROM fanout.item WHERE task_id = %(task)s AND position = o.position LIMIT 1) i
                WHERE r.due_at <= clock_timestamp()
            ) sized WHERE coalesce(bytes_before, 0) < {_PAGE_BYTES} ORDER BY n""",
        {"task": task_id},
    )
    return [Entry(row[0], row[1], items.to_record(task_id, row[2:])) for row in rows]


def fail(db: Database, task_id: int, entry: Entry, error: str, delay: float | None) -> None:
    """Record the hook's error. It is tried again after `delay` seconds, or given up with None."""
    db.write(
        "SELECT fanout.fail_on_item(%(task)s, %(id)s, %(error)s, %(delay)s)",
        {"task": task_id, "id": entry.id, "error": error, "delay": delay},
    )


def create_engine(db: Database) -> "Engine":
    import sqlalchemy  # A worker process whose jobs have no `on_item` never loads it.

    def connect() -> connection:
        opened = connecting.connect(db.address.url)
        opened.autocommit = False
        return opened

    # Its errors are stored and logged, so they must not quote the user's rows.
    return sqlalchemy.create_engine(
        "postgresql+psycopg2://", creator=connect, pool_size=1, max_overflow=3, pool_pre_ping=True, hide_parameters=True
    )


class Taker:
    """One connection on which outcomes are taken, each in a transaction of its own."""

    def __init__(self, connection: "Connection") -> None:
        from sqlalchemy import event

        self.connection = connection
        self._in_hook = False
        event.listen(connection, "commit", self._refuse_in_hook)

    def take(self, task_id: int, entry: Entry, hook: Callable[[ItemRecord, "Connection"], object]) -> None:
        """Commit what the hook writes if, and only if, that transaction also removes the entry."""
        with self.connection.begin() as transaction:
            self._in_hook = True
            try:
                hook(entry.record, self.connection)
            finally:
                self._in_hook = False
            if not transaction.is_active:
                raise Misuse("on_item must not end its transaction; for a part that may fail, use begin_nested()")
            if not self.connection.exec_driver_sql(_TAKE, (task_id, entry.id)).rowcount:
                transaction.rollback()

    def _refuse_in_hook(self, _connection: "Connection") -> None:
        if self._in_hook:
            self.connection.invalidate()
            raise Misuse("on_item must not commit: Fanout does, together with its own record of the call")


@contextmanager
def taker(engine: "Engine") -> Iterator[Taker]:
    from sqlalchemy.exc import SQLAlchemyError

    try:
        opened = engine.connect()
    except SQLAlchemyError as error:
        raise DatabaseUnavailable(str(error).partition("\n")[0]) from None
    with opened:
        yield Taker(opened)
