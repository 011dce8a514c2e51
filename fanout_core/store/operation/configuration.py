"""The operator's values for caps and limits."""

from fanout_core.store.connection.database import Database, Executor
from fanout_core.store.operation.workers import Declaration


def names(db: Executor, kind: str) -> list[str]:
    """Every queue or limit that a worker has ever declared, or an operator has set."""
    return [name for (name,) in db.rows("SELECT name FROM fanout.allowance WHERE kind = %(kind)s", {"kind": kind})]


def seed(db: Database, declared: Declaration) -> None:
    """Store a declaration for a name that has none. The first worker to declare the name replaces it."""
    db.write(
        """INSERT INTO fanout.allowance
               (kind, name, declared_concurrency, declared_rate, declared_period, per_group, per_process)
           VALUES (%(kind)s, %(name)s, %(concurrency)s, %(rate)s, %(period)s, %(per_group)s, %(per_process)s)
           ON CONFLICT DO NOTHING""",
        vars(declared),
    )


def override(
    db: Database, kind: str, name: str, concurrency: float | None, rate: float | None, period: float | None
) -> None:
    """Set the operator's values. None keeps one as it is, and infinity removes the bound."""
    db.write(
        "SELECT fanout.operate(%(kind)s, %(name)s, false, %(concurrency)s, %(rate)s, %(period)s)",
        {"kind": kind, "name": name, "concurrency": concurrency, "rate": rate, "period": period},
    )


def reset(db: Database, kind: str, name: str) -> None:
    """Drop the operator's values, and reopen a limit that is held."""
    db.write("SELECT fanout.operate(%(kind)s, %(name)s, true, NULL, NULL, NULL)", {"kind": kind, "name": name})


def has_group(db: Executor, name: str, group: str) -> bool:
    """Whether a limit keeps anything for this group alone."""
    return bool(db.rows("SELECT 1 FROM fanout.limit_state WHERE limit_key = %(key)s", {"key": f"{name}/{group}"}))


def reopen(db: Database, name: str, group: str | None) -> None:
    """End a limit's holds, for one group or with None for all, and forget the pace that was found."""
    db.write("SELECT fanout.reopen_limit(%(name)s, %(group)s)", {"name": name, "group": group})
