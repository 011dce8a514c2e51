"""A pool of connections on which every statement is a transaction of its own, with a deadline."""

import math
import os
import random
import select
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from queue import Empty, LifoQueue
from typing import Any, Protocol, TypeVar

import psycopg2
import structlog
from psycopg2.extensions import TRANSACTION_STATUS_IDLE, connection

from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.store.connection import connecting, liveness, watchdog

Row = tuple[Any, ...]
Values = Mapping[str, Any] | None
T = TypeVar("T")

DEADLINE = 30.0  # Seconds. Every statement works on a bounded batch, so silence this long means a dead connection.
_SLOWEST_LINK = 100_000  # Bytes a second. A statement's deadline grows by the time that its values need at this speed.
POOL_SIZE = 3  # With its dispatcher and its listener, a worker process then has at most five connections.

# The functions lock and then read, which is only right at this level, whatever the server's default is.
_READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
# Goes before a statement on items or messages, whose statistics are usually of a time when they were few.
BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;"

log = structlog.get_logger(__name__)


class Executor(Protocol):
    """Whatever can run a statement: a Database, one of its transactions, or a caller's connection."""

    def rows(self, sql: str, values: Values = None) -> list[Row]: ...


@dataclass(frozen=True)
class Address:
    """Where the database is. `listen_url` goes round a pooler, through which LISTEN does not work."""

    url: str
    listen_url: str | None = None

    def __repr__(self) -> str:
        return "Address(...)"


class Database:
    """Safe to share between threads and across a fork. It asks for its address, and connects, at first use."""

    def __init__(self, locate: Callable[[], Address], pool_size: int = POOL_SIZE) -> None:
        self.patience = 0.0  # Seconds that the next new connection, and no later one, waits for the database to wake.
        self._locate = locate
        self._pool_size = pool_size
        self._pool = _Pool(pool_size)

    @cached_property
    def address(self) -> Address:
        return self._locate()

    def with_pool(self, size: int) -> "Database":
        """The same database on connections of its own, for work that must not wait behind other work."""
        return Database(lambda: self.address, size)

    def resize(self, size: int) -> None:
        """Allow `size` connections from now on."""
        self._pool_size = size
        self.close()

    def rows(self, sql: str, values: Values = None, *, deadline: float = DEADLINE) -> list[Row]:
        """Run one statement. The server takes and frees its locks with no further word from this client."""
        with self._connection() as held:
            return _run(held, sql, values, deadline)

    def write(self, sql: str, values: Values = None, *, deadline: float = DEADLINE) -> list[Row]:
        """Run one statement that takes locks. Its reply must be small: it is sent before the commit."""
        return self.rows(_READ_COMMITTED + sql, values, deadline=deadline)

    @contextmanager
    def transaction(self, *, deadline: float = DEADLINE) -> Iterator[Executor]:
        """Several statements as one. The server ends it if this client stalls, so it must take no contended lock."""
        with self._connection() as held:
            session = _Session(held, deadline)
            session.rows(f"BEGIN; {_READ_COMMITTED}SET LOCAL idle_in_transaction_session_timeout = '8s'")
            yield session
            session.rows("COMMIT")

    def close(self) -> None:
        """Close the idle connections. A later statement opens a new one."""
        pool, self._pool = self._pool, _Pool(self._pool_size)
        pool.close()

    @contextmanager
    def _connection(self) -> Iterator[connection]:
        if self._pool.pid != os.getpid():
            self._pool = _Pool(self._pool_size)
        pool = self._pool
        held = pool.take()
        try:
            if held is None or _ended_by_server(held):
                patience, self.patience = self.patience, 0
                held = connecting.connect(self.address.url, patience)
                # Behind a pooler, another client's LISTEN can deliver here, and nothing would empty the list.
                held.notifies = deque(maxlen=0)  # type: ignore[assignment]
            yield held
        except DatabaseUnavailable:
            if held is not None:
                held.close()
            raise
        finally:
            pool.give_back(held)


class Impatient:
    """An Executor whose statements together get `seconds`, on the server too, so that none piles up behind a lock."""

    def __init__(self, db: Database, seconds: float) -> None:
        self._db = db
        self._until = time.monotonic() + seconds

    def rows(self, sql: str, values: Values = None) -> list[Row]:
        left = max(self._until - time.monotonic(), 0.001)
        return self._db.rows(f"SET LOCAL statement_timeout = {math.ceil(left * 1000)}; {sql}", values, deadline=left)


class _Pool:
    """Places for connections, each empty until it is needed.

    psycopg2's pool raises when it is exhausted. SQLAlchemy's cannot be imported without the rest of SQLAlchemy, which
    a worker process otherwise never loads: that takes its start from 0.50 to 0.63 s of CPU, and it from 52 to 63 MB.
    """

    def __init__(self, size: int) -> None:
        self.pid = os.getpid()
        self._closed = False
        self._places: LifoQueue[connection | None] = LifoQueue()
        for _ in range(size):
            self._places.put(None)

    def take(self) -> connection | None:
        try:
            return self._places.get(timeout=DEADLINE)
        except Empty:
            raise DatabaseUnavailable(f"no database connection came free within {DEADLINE:g} s") from None

    def give_back(self, held: connection | None) -> None:
        if held is not None and (self._closed or held.get_transaction_status() != TRANSACTION_STATUS_IDLE):
            held.close()
        self._places.put(None if held is None or held.closed else held)

    def close(self) -> None:
        self._closed = True
        if self.pid == os.getpid():  # After a fork, these connections are the parent's.
            with self._places.mutex:
                for held in filter(None, self._places.queue):
                    held.close()


def _ended_by_server(idle: connection) -> bool:
    """An idle connection has something to read only if the server has ended it."""
    if idle.closed:
        return True
    poller = select.poll()
    poller.register(idle.fileno(), select.POLLIN)
    if poller.poll(0):
        idle.close()
    return bool(idle.closed)


@dataclass
class _Session:
    held: connection
    deadline: float

    def rows(self, sql: str, values: Values = None) -> list[Row]:
        return _run(self.held, sql, values, self.deadline)


def _run(held: connection, sql: str, values: Values, deadline: float) -> list[Row]:
    size = sum(len(value) for value in values.values() if type(value) is str) if values else 0
    try:
        with held.cursor() as cursor:
            with watchdog.deadline(held, deadline + size / _SLOWEST_LINK):
                cursor.execute(sql, values)
            return cursor.fetchall() if cursor.description else []
    except psycopg2.Error as error:
        if (meaning := connecting.explain(error)) is error:
            raise
        raise meaning from None


def reconnect_delay(failures: int, ceiling: float = 1.0) -> float:
    """Seconds to wait after that many failures in a row. The default ceiling is a tenth of the default lease."""
    return min(ceiling, 0.025 * 2.0 ** min(failures, 10)) * random.uniform(0.5, 1)


def patiently(call: Callable[[], T]) -> T:
    """Repeat a call that is safe to repeat until the database answers."""
    failures = 0
    try:
        while True:
            try:
                with liveness.attempt():
                    return call()
            except DatabaseUnavailable as error:
                if not failures:
                    log.warning("database_unavailable", error=str(error))
                failures += 1
                time.sleep(reconnect_delay(failures))
    finally:
        liveness.give_up()
