"""Running the migrations. SQLAlchemy and Alembic are slow to import, so only a process that migrates imports this."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from importlib import resources

import psycopg2
import sqlalchemy
from alembic import command
from alembic.config import Config
from psycopg2 import errors
from psycopg2.extensions import connection

from fanout_core.model.errors import FanoutError, SchemaError
from fanout_core.store.connection import connecting
from fanout_core.store.connection.database import Database
from fanout_core.store.migration import draining
from fanout_core.store.migration.locks import ANOTHER_MIGRATOR, LOCK_TABLES, ONE_MIGRATOR, Waiter
from fanout_migrations import replacing_routines

_BUSY = (errors.LockNotAvailable, errors.QueryCanceled, errors.DeadlockDetected)
_GAP = "a gap between the transactions on Fanout's tables"
_HOLDERS_PATIENCE = 10.0  # Seconds that workers stand idle for another transaction, before they go back to work.
# A client that freezes or is cut off keeps the workers from claiming for no longer than this.
_PATIENT = """SET LOCAL idle_in_transaction_session_timeout = '60s';
    SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0"""

_alembic_lock = threading.Lock()  # Alembic keeps its context in module globals.


def upgrade(db: Database, revision: str) -> None:
    """Bring the tables and the routines to `revision` in one transaction, once the older workers hold nothing."""
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg2://",
        creator=lambda: _connect(db),
        poolclass=sqlalchemy.NullPool,
        isolation_level="READ COMMITTED",
    )
    waiter = Waiter(db)
    while True:
        try:
            with engine.connect() as transaction:
                if not transaction.exec_driver_sql(ONE_MIGRATOR).scalar():
                    transaction.rollback()
                    waiter.pause(ANOTHER_MIGRATOR)
                    continue
                transaction.exec_driver_sql(_PATIENT)
                stored = _stored_revision(transaction)
                if stored >= revision:
                    return
                if not stored or _drain_and_lock(db, transaction, waiter):
                    with _alembic_lock:
                        _apply(transaction, revision)
                    return transaction.commit()
        except sqlalchemy.exc.DBAPIError as error:
            if not isinstance(error.orig, _BUSY):
                raise _explained(error.orig, "the migration failed and changed nothing") from None
            waiter.pause(_GAP)


def _stored_revision(transaction: sqlalchemy.Connection) -> str:
    run = transaction.exec_driver_sql
    if run("SELECT to_regclass('fanout.alembic_version')").scalar():
        return run("SELECT max(version_num) FROM fanout.alembic_version").scalar() or ""
    # IF NOT EXISTS would still need the right to create schemas, which the owner of this one may lack.
    if not run("SELECT 1 FROM pg_namespace WHERE nspname = 'fanout'").first():
        run("CREATE SCHEMA fanout")
    return ""


def _drain_and_lock(db: Database, transaction: sqlalchemy.Connection, waiter: Waiter) -> bool:
    """Returns false if a long transaction, such as a backup's, is in the way. Work should go on until that ends."""
    run = transaction.exec_driver_sql

    def got(take: Callable[[], object]) -> bool:
        give_up_at = time.monotonic() + _HOLDERS_PATIENCE
        while time.monotonic() < give_up_at:
            try:
                with transaction.begin_nested():
                    take()
                return True
            except sqlalchemy.exc.DBAPIError as error:
                if not isinstance(error.orig, _BUSY):
                    raise
            waiter.outlast_holders(give_up_at - time.monotonic())
            waiter.pause(_GAP)
        return False

    def install_gate() -> None:
        with transaction.engine.begin() as separate:
            separate.exec_driver_sql(draining.GATE)

    if not waiter.outlast_holders(_HOLDERS_PATIENCE):  # Or the workers would be drained for nothing.
        return False
    if not got(install_gate):
        return False
    run(draining.STOP_CLAIMS)
    while running := draining.still_running(db):
        draining.excuse_tasks(db)
        waiter.pause(running)
        run("SELECT")  # Shows the server that this client is alive.
    if locked := got(lambda: run(LOCK_TABLES)):
        run(f"SET LOCAL idle_in_transaction_session_timeout = '8s'; {draining.SHUT_OUT}")
    return locked


def _apply(transaction: sqlalchemy.Connection, revision: str) -> None:
    config = Config(attributes={"connection": transaction})
    config.set_main_option("script_location", str(resources.files("fanout_migrations")).replace("%", "%%"))
    with replacing_routines(transaction):
        command.upgrade(config, revision)


def run_backlog(db: Database) -> None:
    """Run the statements that no transaction may hold. They stop no work, so they wait as long as they must."""
    waiter = Waiter(db)
    # The lock is a second connection's, since a session's own would be lost behind a pooler.
    with closing(_connect(db)) as guard, closing(_connect(db)) as working, ThreadPoolExecutor(1) as thread:
        try:
            while not _rows(guard, f"BEGIN ISOLATION LEVEL READ COMMITTED; {ONE_MIGRATOR}")[0][0]:
                _rows(guard, "ROLLBACK")
                waiter.pause(ANOTHER_MIGRATOR)
            _rows(guard, "SET LOCAL idle_in_transaction_session_timeout = 0")
            for file, statement in db.rows("SELECT file, statement FROM fanout.migration_backlog ORDER BY file"):
                running = thread.submit(_run_alone, working, statement)
                waiter.watch(working.get_backend_pid(), file, lambda seconds: bool(wait([running], seconds).done))  # noqa: B023
                running.result()
                db.write("DELETE FROM fanout.migration_backlog WHERE file = %(file)s", {"file": file})
        except psycopg2.Error as error:
            raise _explained(error, "the schema is usable, but run `fanout migrate` again to finish it") from None
        except BaseException:
            working.cancel()
            raise


def _run_alone(working: connection, statement: str) -> None:
    _rows(working, "SET statement_timeout = 0; SET lock_timeout = 0")
    # A build that was cut short leaves an invalid index, which IF NOT EXISTS would take for the real one.
    for name, relname in _rows(
        working,
        """SELECT oid::regclass::text, relname FROM pg_index JOIN pg_class ON oid = indexrelid
           WHERE NOT indisvalid AND relnamespace = 'fanout'::regnamespace""",
    ):
        if relname in statement.split():
            _rows(working, f"DROP INDEX CONCURRENTLY {name}")
    _rows(working, statement)
    _rows(working, "RESET statement_timeout; RESET lock_timeout")


def _connect(db: Database) -> connection:
    return connecting.connect(db.address.url)


def _rows(held: connection, statement: str) -> list[tuple[str, ...]]:
    with held.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else []


def _explained(error: BaseException | None, consequence: str) -> FanoutError:
    meaning = connecting.explain(error) if isinstance(error, psycopg2.Error) else None
    if isinstance(meaning, FanoutError) and not isinstance(meaning, SchemaError):  # That would advise a migration.
        return meaning
    cause = str(error).splitlines()[0]
    if isinstance(error, errors.DependentObjectsStillExist):  # The detail names the user's view or function.
        cause += f" ({'; '.join((error.diag.message_detail or '').splitlines())})"
    return SchemaError(f"{consequence}: {cause}")
