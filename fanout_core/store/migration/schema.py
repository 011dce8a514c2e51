"""Creating and upgrading the schema, and refusing one that this code cannot use."""

from typing import TypeVar
from weakref import WeakSet

from fanout_core.model.errors import SchemaError, SchemaTooNew
from fanout_core.store.connection import connecting
from fanout_core.store.connection.database import Database, Executor

REVISION = "0003"  # The newest migration. Revisions sort as text.
_OLDEST_SERVER = 140000

_AnyExecutor = TypeVar("_AnyExecutor", bound=Executor)
_usable: WeakSet[Executor] = WeakSet()


def stored_revision(db: Executor) -> str | None:
    """The schema's revision. Its absence raises nothing, so a caller's transaction survives the question."""
    if not db.rows("SELECT to_regclass('fanout.alembic_version') IS NOT NULL")[0][0]:
        return None
    revision: str | None = db.rows("SELECT max(version_num) FROM fanout.alembic_version")[0][0]
    return revision


def check(db: Executor) -> None:
    """Raise SchemaError unless this code can use the schema."""
    revision = stored_revision(db)
    if revision is None:
        raise SchemaError(connecting.MISSING_SCHEMA)
    if revision < REVISION:
        raise SchemaError(f"the Fanout schema is at revision {revision}, not {REVISION}; run `fanout migrate`")
    if revision > REVISION:
        raise SchemaTooNew(
            f"the Fanout schema (revision {revision}) is newer than this code ({REVISION}); upgrade fanout-core"
        )


def checked(db: _AnyExecutor) -> _AnyExecutor:
    """Return `db`, once `check` has passed on it."""
    if db not in _usable:
        check(db)
        _usable.add(db)
    return db


def migrate(db: Database) -> bool:
    """Bring the schema up to date, once older workers have drained. Returns whether there was work to do."""
    if behind := (stored_revision(db) or "") < REVISION:
        _check_server(db)
        from fanout_core.store.migration import migrating

        migrating.upgrade(db, REVISION)
    check(db)
    if unfinished := has_backlog(db):
        from fanout_core.store.migration import migrating

        migrating.run_backlog(db)
    return behind or unfinished


def has_backlog(db: Executor) -> bool:
    """Whether a migration has indexes left to build."""
    return bool(db.rows("SELECT 1 FROM fanout.migration_backlog LIMIT 1"))


def _check_server(db: Database) -> None:
    [(version, encoding)] = db.rows("SELECT current_setting('server_version_num')::int, getdatabaseencoding()")
    if version < _OLDEST_SERVER:
        raise SchemaError(f"Fanout needs PostgreSQL 14 or newer, and this server is {version // 10000}")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise SchemaError(f"Fanout needs a UTF8 database, and this one is {encoding}")
