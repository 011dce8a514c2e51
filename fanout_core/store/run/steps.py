"""Reading and storing steps, whose values are JSON text, and the cache of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fanout_core.store.connection.arrays import columns, plain, texts
from fanout_core.store.connection.database import Database, Executor

KEY_MARK = "\x1f"  # Between a step's name and the digest of its key.
MARK = "\x1e"  # Before what sets a row apart from the step of its name: see calls.sql.
_DELETED_AT_ONCE = 1000


class Found(NamedTuple):
    """`others` has the item's other steps, if they were asked for. One that is None there must be read by itself."""

    value: str | None
    cached: bool = False
    others: dict[str, str | None] | None = None
    providers: list[str] | None = None  # Those that were called for the value.


def load(db: Executor, wanted: Sequence[tuple[int | None, int | None, str, float | None, bool]]) -> list[Found]:
    """Look for each task, position and name, then for a cached value of at most that age, and perhaps the others."""
    rows = db.rows(
        "SELECT * FROM fanout.load_steps(%(tasks)s, %(positions)s, %(names)s, %(ages)s, %(others)s)",
        columns(wanted, tasks=plain, positions=plain, names=texts, ages=plain, others=plain),
    )
    return [Found(*row) for row in rows]


class Saved(NamedTuple):
    """A step to store. `cache` is the seconds for which `share` may cache it. A provider's call has the last two."""

    message_id: str
    token: int
    name: str
    value: str
    cache: float | None = None
    call: str | None = None
    request: str | None = None


def save(db: Database, steps: Sequence[Saved]) -> dict[int, bool]:
    """Returns, for each token whose claim stands, whether its steps were stored. If not, they must be sent again."""
    rows = db.write(
        """SELECT * FROM fanout.save_steps(
               %(ids)s, %(tokens)s, %(names)s, %(values)s, %(seconds)s, %(calls)s, %(requests)s)""",
        columns(steps, ids=plain, tokens=plain, names=texts, values=texts, seconds=plain, calls=texts, requests=texts),
    )
    return dict(rows)


def share(db: Database, runs: Sequence[tuple[Any, ...]]) -> None:
    """For each message id and token, put its item's steps in the cache, or take them out."""
    db.write(
        "SELECT fanout.share_steps(%(ids)s, %(tokens)s, %(shared)s)",
        columns(runs, ids=plain, tokens=plain, shared=plain),
    )


def clear_cache(db: Database, job: str | None, step: str | None) -> int:
    """Delete what is cached now, of one job or step or of all, in short transactions. Returns how many values."""
    [(began,)] = db.rows("SELECT clock_timestamp()")
    condition = "(%(job)s IS NULL OR job = %(job)s) AND (%(step)s IS NULL OR step = %(step)s) AND stored_at < %(began)s"
    total = 0
    while deleted := _delete_cached(db, condition, job=job, step=step, began=began):
        total += deleted
    return total


def drop_expired(db: Database) -> int:
    """Delete one batch of expired values. Returns how many."""
    return _delete_cached(db, "expires_at < now() ORDER BY expires_at")


def _delete_cached(db: Database, condition: str, **values: object) -> int:
    [(deleted,)] = db.write(
        f"""WITH gone AS (
                DELETE FROM fanout.cache WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM fanout.cache WHERE {condition} LIMIT {_DELETED_AT_ONCE} FOR UPDATE SKIP LOCKED))
                RETURNING 1)
            SELECT count(*) FROM gone""",
        values,
    )
    return int(deleted)
