"""Alembic migrations for the schema `fanout`.

sql/REVISION/ holds a revision's tables, indexes and explicit drops, in files that run in name order.
functions/ holds the one current definition of each routine. Every upgrade drops the routines first and applies all of
it last, so a revision's files can call none.
All that is one transaction. A file named *.concurrently.sql is the exception: it holds one statement, such as
CREATE INDEX CONCURRENTLY IF NOT EXISTS, which runs after the commit and must be safe to repeat.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection

_HERE = Path(__file__).parent


def apply_revision(connection: Connection, revision: str) -> None:
    for path in sorted((_HERE / "sql" / revision).glob("*.sql")):
        if path.name.endswith(".concurrently.sql"):
            connection.exec_driver_sql(
                "INSERT INTO fanout.migration_backlog VALUES (%s, %s)",
                (f"{revision}/{path.name}", path.read_text(encoding="utf-8")),
            )
        else:
            _run(connection, path)


@contextmanager
def replacing_routines(connection: Connection) -> Iterator[None]:
    """Drop the routines, let the block change the tables, and define the routines anew. Each role keeps its rights."""
    _run(connection, _HERE / "sql" / "note_rights.sql")
    _run(connection, _HERE / "sql" / "drop_routines.sql")
    yield
    # A routine may call one that a later file defines, so bodies are only checked on a second pass.
    for checked in ("off", "on"):
        connection.exec_driver_sql(f"SET LOCAL check_function_bodies = {checked}")
        for path in sorted((_HERE / "functions").glob("*.sql")):
            _run(connection, path)
    _run(connection, _HERE / "sql" / "planner_options.sql")
    _run(connection, _HERE / "sql" / "carry_rights.sql")


def _run(connection: Connection, path: Path) -> None:
    connection.exec_driver_sql(path.read_text(encoding="utf-8"), execution_options={"no_parameters": True})
