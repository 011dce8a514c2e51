"""How a migration gets its locks with no deadlock and no long stop to the work, and says whom it waits for."""

import math
import random
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import structlog

from fanout_core.store.connection.database import Executor

ONE_MIGRATOR = "SELECT pg_try_advisory_xact_lock(1717661232, 0)"
ANOTHER_MIGRATOR = "another migration"


def locking(gently: str, fully: str) -> str:
    """Statements that take a lock which stops no work, and then one that does.

    Everything queues behind the second, so that wait is short. It ends before Postgres looks for a deadlock
    (after 1 s), which might make a worker the victim. The first wait is long enough for autovacuum to give way.
    """
    return f"""SET LOCAL lock_timeout = '2s'; {gently};
        SET LOCAL lock_timeout = '100ms'; SET LOCAL statement_timeout = '600ms'; {fully};
        SET LOCAL statement_timeout = 0"""


# All the tables are locked first, in the order that workers use, so the migration waits for nothing once it has begun.
LOCK_TABLES = """
    SELECT set_config('fanout.tables', string_agg(oid::regclass::text, ', ' ORDER BY
        array_position('{worker, process, task, queue}', relname::text), relname), true)
    FROM pg_class WHERE relnamespace = 'fanout'::regnamespace AND relkind = 'r'
        AND relname NOT IN ('alembic_version', 'compatibility');
    """ + locking(
    "DO $$ BEGIN EXECUTE 'LOCK ' || current_setting('fanout.tables') || ' IN SHARE UPDATE EXCLUSIVE MODE'; END $$",
    """DO $$ BEGIN
        PERFORM fanout.lock_worker(id) FROM fanout.worker;
        EXECUTE 'LOCK ' || current_setting('fanout.tables');
    END $$""",
)

_REPEAT_AFTER = 30.0  # Seconds until the same wait is logged again.
_CHANGE_AFTER = 2.0  # Seconds until a different one is, since a drain's changes with each item that ends.
_BRIEF = 0.1  # Seconds in which a worker's own transactions end, and which are not worth a line.

log = structlog.get_logger(__name__)


class Holder(NamedTuple):
    """A transaction with locks on Fanout's tables. Its query is left out, since that can hold secrets."""

    transaction: str
    description: str


class Waiter:
    """Pauses between a migration's tries, and logs the reason."""

    def __init__(self, db: Executor) -> None:
        self._db = db
        self._said: tuple[str, float] = ("", -math.inf)

    def pause(self, reason: str) -> None:
        if time.monotonic() > self._said[1] + (_REPEAT_AFTER if reason == self._said[0] else _CHANGE_AFTER):
            self._said = (reason, time.monotonic())
            log.warning("migration_waiting", waiting_for=reason)
        time.sleep(random.uniform(0.2, 0.4))

    def outlast_holders(self, patience: float) -> bool:
        """Wait until the transactions that hold a table now have ended, since a try before that would stop work.

        Returns false if that takes more than `patience` seconds.
        """
        give_up_at = time.monotonic() + patience
        first = {holder.transaction for holder in self._holders()}
        time.sleep(_BRIEF)
        while holders := [holder for holder in self._holders() if holder.transaction in first]:
            if time.monotonic() > give_up_at:
                return False
            self.pause(_listed(holders))
        return True

    def watch(self, pid: int, what: str, ends_within: Callable[[float], bool]) -> None:
        """Report on a statement that another connection is running, until it ends."""
        while not ends_within(1):
            rows = self._db.rows(
                """SELECT pid::text, format('process %%s (%%s)', pid, coalesce(nullif(application_name, ''), usename))
                   FROM pg_stat_activity WHERE pid = ANY (pg_blocking_pids(%(pid)s)) ORDER BY pid""",
                {"pid": pid},
            )
            behind = _listed([Holder(*row) for row in rows])
            self.pause(f"{what}, behind {behind}" if behind else what)

    def _holders(self) -> list[Holder]:
        rows = self._db.rows(
            """SELECT l.virtualtransaction, format('%s, which holds %s',
                   'process ' || l.pid || ' ('
                       || coalesce(nullif(a.application_name, ''), a.usename, 'autovacuum') || ')',
                   string_agg(DISTINCT 'fanout.' || c.relname, ', ')), l.pid IS NULL
               FROM pg_locks l JOIN pg_class c ON c.oid = l.relation LEFT JOIN pg_stat_activity a ON a.pid = l.pid
               WHERE l.granted AND c.relnamespace = 'fanout'::regnamespace AND c.relkind = 'r'
                   AND c.relname <> 'alembic_version' AND a.backend_type IS DISTINCT FROM 'autovacuum worker'
                   AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
               GROUP BY l.virtualtransaction, l.pid, a.application_name, a.usename, a.xact_start
               ORDER BY a.xact_start NULLS FIRST, l.pid"""
        )
        return [Holder(name, f"a prepared transaction{text}" if prepared else text) for name, text, prepared in rows]


def _listed(holders: Collection[Holder]) -> str:
    return "; ".join([holder.description for holder in holders][:5])
