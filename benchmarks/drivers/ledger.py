"""The hand-written parent (ledger.sql), for the systems that have none. The close reaches the submitter by NOTIFY."""

import json
import select
import threading
from pathlib import Path
from typing import Any

from psycopg2.pool import ThreadedConnectionPool

from benchmarks.drivers.protocol import SUBMITTERS, Driver, Outcome, child, option

# One for each submitting or working thread, and one to listen on.
CONNECTIONS = SUBMITTERS + 1

_pool = ThreadedConnectionPool(0, CONNECTIONS, option("url"))
_pool.minconn = CONNECTIONS  # Or the pool closes each connection that is handed back.
_free = threading.Semaphore(CONNECTIONS - 1)  # The pool raises when it is empty; callers should wait.


def query(sql: str, *values: object) -> list[Any]:
    """Run one statement in a transaction of its own, and return its first column."""
    with _free:
        connection = _pool.getconn()
        try:
            connection.autocommit = True
            with connection.cursor() as cursor:
                cursor.execute(sql, values or None)
                return [row[0] for row in cursor] if cursor.description else []
        finally:
            _pool.putconn(connection)


def open_parent(items: int) -> int:
    """Store a parent with its pending items, and return its id."""
    return int(query("SELECT open_parent(%s)", items)[0])


def run_item(parent: int, n: int, seconds: float) -> None:
    """Claim one item, run it, and record result, counter and close in one statement."""
    if query("SELECT claim_item(%s, %s)", parent, n)[0]:
        query("SELECT settle_item(%s, %s, %s)", parent, n, json.dumps(child(n, seconds)))


class LedgerDriver(Driver):
    """A driver whose handle on a task is the id of a row in `parents`."""

    def setup(self) -> None:
        query(Path(__file__).with_suffix(".sql").read_text())

    def connect(self) -> None:
        self._closed: set[int] = set()
        self._listener = _pool.getconn()
        self._listener.autocommit = True
        self._listener.cursor().execute("LISTEN closed")

    def wait(self, task: int) -> None:
        while task not in self._closed:
            select.select([self._listener], [], [])
            self._listener.poll()
            self._closed.update(int(notice.payload) for notice in self._listener.notifies)
            self._listener.notifies.clear()

    def outcome(self, task: int) -> Outcome:
        return {
            "closes": query("SELECT closes FROM parents WHERE id = %s", task)[0],
            "results": query("SELECT result FROM items WHERE parent = %s AND state = 'succeeded'", task),
        }
