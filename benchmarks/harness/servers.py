"""The one Postgres that all systems share, and Celery's Redis."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg2

from benchmarks.harness.environments import program
from benchmarks.harness.processes import Process, free_port
from fanout_core.embedded import PostgresServer

# Durable commits, and memory and WAL sized as for a small production server.
SETTINGS: dict[str, str | int] = {
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": 300,
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
}
# The idle suite counts statements in this log. Nothing but errors is logged otherwise.
_LOGGING = {"logging_collector": "on", "log_destination": "csvlog", "log_rotation_size": "0"}


def execute(url: str, sql: str, *values: object) -> list[Any]:
    """Run SQL on a connection of its own, outside any transaction, and return the rows."""
    with closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        with connection.cursor() as cursor:
            cursor.execute(sql, values or None)
            return cursor.fetchall() if cursor.description else []


class Postgres(PostgresServer):
    """A throwaway server, reached over TCP as one in a cluster would be."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, settings=SETTINGS | _LOGGING, port=free_port())
        self._numbers = itertools.count()

    @contextmanager
    def database(self) -> Iterator[str]:
        """Yield the URL of a new database. Dropping it forces a checkpoint, so no run pays for an earlier one."""
        name = f"bench_{next(self._numbers)}"
        execute(self.url, f"CREATE DATABASE {name}")
        try:
            yield f"{self.url.rpartition('/')[0]}/{name}"
        finally:
            # Ctrl-C reaches the server too, and may have stopped it already.
            with suppress(psycopg2.OperationalError):
                execute(self.url, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def redis(log: Path) -> Iterator[str]:
    """Yield the URL of a new Redis. It writes nothing to disk, which favours it over Postgres."""
    port = free_port()
    command = [program("redis-server", "celery"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    server = Process(command, os.environ, log)
    try:
        server.wait_until(lambda: "Ready to accept connections" in log.read_text(), "start")
        yield f"redis://127.0.0.1:{port}/0"
    finally:
        server.kill()
