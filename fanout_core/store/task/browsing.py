"""Pages of tasks, items and failures for people who are waiting for the answer."""

import re
import time
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fanout_core.model.encoding import MAX_ITEMS, dumps, fitted
from fanout_core.model.states import ItemState
from fanout_core.model.values import ItemRecord, TaskStatus
from fanout_core.store.connection.database import Database, Executor
from fanout_core.store.task import editing, items, tasks

_SCAN_SECONDS = 0.08  # After this long, a search returns what it has and says where to carry on.
_GROUPS = 50
_STEPS = 20

_WITHOUT_RESULT = tasks.STATUS_COLUMNS.replace("t.result,", "NULL,")


@dataclass(frozen=True)
class ItemFilter:
    """`error` is a group as `failures` names it. `text` is looked for in the key, data, result and error."""

    state: ItemState | None = None
    error: str | None = None
    text: str | None = None
    key: str | None = None
    to_check: bool = False  # It has answers to check, and so has succeeded.


@dataclass(frozen=True)
class FailureGroup:
    error: str
    count: int
    example_key: str


def task_page(db: Executor, wanted: tasks.TaskFilter, *, before: int | None, limit: int) -> list[TaskStatus]:
    """Tasks with ids below `before`, newest first, without their results, which may be megabytes each."""
    return tasks.page(db, wanted, before=before, limit=limit, columns=_WITHOUT_RESULT)


def item_page(
    db: Database, task_id: int, wanted: ItemFilter, *, after: int, limit: int, brief: bool = False
) -> tuple[list[ItemRecord], int | None]:
    """Up to `limit` matching items past position `after`, and the position to carry on after, or None at the end."""
    values = {
        "task": task_id,
        "state": "to_check" if wanted.to_check else wanted.state,
        "error": wanted.error and fitted(wanted.error),
        "text": wanted.text and _in_any_case(wanted.text, fitted),
        "json_text": wanted.text and _in_any_case(wanted.text, lambda text: dumps(text)[1:-1]),
    }
    if wanted.key is not None:
        at = editing.positions(db, task_id, [wanted.key]).get(wanted.key, -1)
        records, _ = (
            item_page(db, task_id, replace(wanted, key=None), after=at - 1, limit=1, brief=brief)
            if at > after
            else ([], None)
        )
        return [record for record in records if record.position == at], None
    stop_at = time.monotonic() + _SCAN_SECONDS
    positions: list[int] = []
    upto: int | None = after
    # One match beyond the page shows that there is a next one.
    while upto is not None and len(positions) <= limit and (upto == after or time.monotonic() < stop_at):
        [(found, upto)] = db.rows(
            """SELECT * FROM fanout.search_items(
                   %(task)s, %(after)s, %(limit)s, %(state)s, %(error)s, %(text)s, %(json_text)s)""",
            values | {"after": upto, "limit": limit + 1 - len(positions)},
        )
        positions += found
    rows = db.rows(
        f"SELECT *, {items.EXTRA_COLUMNS} FROM fanout.items_at(%(task)s, %(positions)s::integer[], %(brief)s)",
        {"task": task_id, "positions": positions[:limit], "brief": brief},
    )
    records = [items.to_record(task_id, row) for row in rows]
    resume = records[-1].position if 0 < len(records) < len(positions) else upto
    # An item may have moved on between the two statements.
    return [record for record in records if wanted.state in (None, record.state)], resume


def _in_any_case(text: str, stored: Callable[[str], str]) -> str:
    """A regular expression for text that is `stored` so. In the C locale, Postgres knows the cases of ASCII only."""

    def spellings(letter: str) -> str:
        cases = {letter} if letter.isascii() else {letter, letter.lower(), letter.upper(), letter.upper().lower()}
        # File names from a Mac have their accents apart.
        forms = {unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD")}
        choices = "|".join(re.escape(stored(form)) for form in sorted(forms | cases))
        return f"(?:{choices})"

    return "".join(map(spellings, unicodedata.normalize("NFC", text)))


def failures(db: Executor, task_id: int) -> tuple[list[FailureGroup], int]:
    """The commonest errors, and how many failures were looked at to find them."""
    rows = db.rows("SELECT * FROM fanout.failure_groups(%(task)s, %(limit)s)", {"task": task_id, "limit": _GROUPS})
    return [FailureGroup(*row[:3]) for row in rows], rows[0][3] if rows else 0


def working_seconds(db: Executor, task_ids: Sequence[int]) -> dict[int, float]:
    """The time since each task started, if it has, less the time for which it was paused or closed."""
    rows = db.rows(
        """SELECT id, greatest(extract(epoch FROM
               coalesce(stopped_at, closed_at, clock_timestamp()) - started_at - stopped_for), 0)::float8
           FROM fanout.task WHERE id = ANY (%(ids)s::bigint[]) AND started_at IS NOT NULL""",
        {"ids": list(task_ids)},
    )
    return {row[0]: row[1] for row in rows}


def last_due_in(db: Executor, task_id: int) -> float | None:
    """Seconds until the last of the items that sleep or wait for a retry is due."""
    [(seconds,)] = db.rows(
        """SELECT extract(epoch FROM max(due_at) - clock_timestamp())::float8 FROM fanout.queue
           WHERE message_id BETWEEN fanout.message_id(%(task)s, 0) AND fanout.message_id(%(task)s, %(most)s)
               AND owner IS NULL AND due_at > clock_timestamp() AND isfinite(due_at)""",
        {"task": task_id, "most": MAX_ITEMS},
    )
    return None if seconds is None else float(seconds)


def cached_steps(db: Executor, job: str) -> list[str]:
    """The first names under which a job has cached values. It reads one index entry for each."""
    rows = db.rows(
        """WITH RECURSIVE names(step) AS (
               SELECT min(step) FROM fanout.cache WHERE job = %(job)s
               UNION ALL
               SELECT (SELECT min(c.step) FROM fanout.cache c WHERE c.job = %(job)s AND c.step > names.step)
               FROM names WHERE step IS NOT NULL)
           SELECT step FROM names WHERE step IS NOT NULL LIMIT %(limit)s""",
        {"job": job, "limit": _STEPS},
    )
    return [step for (step,) in rows]
