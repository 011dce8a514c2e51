"""Alembic migrations for the schema `fanout`.

sql/REVISION/ holds a revision's tables, indexes and explicit drops, in files that run in name order.
functions/ holds the one current definition of each routine, and every upgrade applies all of it afterwards.
All that is one transaction. A file named *.concurrently.sql is the exception: it holds one statement, such as
CREATE INDEX CONCURRENTLY IF NOT EXISTS, which runs after the commit and must be safe to repeat.
"""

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


def apply_functions(connection: Connection) -> None:
    _run(connection, _HERE / "sql" / "drop_routines.sql")
    # A routine may call one that a later file defines, so bodies are only checked on a second pass.
    for checked in ("off", "on"):
        connection.exec_driver_sql(f"SET LOCAL check_function_bodies = {checked}")
        for path in sorted((_HERE / "functions").glob("*.sql")):
            _run(connection, path)
    _run(connection, _HERE / "sql" / "planner_options.sql")


def apply_grants(connection: Connection, old_relations: list[int]) -> None:
    """Give each role the rights on new tables and sequences that it has on old ones, so that its pods keep working."""
    grants = connection.exec_driver_sql(
        """SELECT format('GRANT %%s ON %%s TO %%s', a.privilege_type, new.oid::regclass,
               CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END)
           FROM pg_class new JOIN pg_class old USING (relkind, relnamespace), aclexplode(old.relacl) a
           WHERE old.oid IN ('fanout.queue'::regclass, 'fanout.claim_token'::regclass)
               AND new.oid::bigint <> ALL (%(old)s::bigint[]) AND a.grantee <> new.relowner""",
        {"old": old_relations},
    )
    for grant in grants.scalars().all() if old_relations else ():
        connection.exec_driver_sql(grant, execution_options={"no_parameters": True})


def _run(connection: Connection, path: Path) -> None:
    connection.exec_driver_sql(path.read_text(encoding="utf-8"), execution_options={"no_parameters": True})
