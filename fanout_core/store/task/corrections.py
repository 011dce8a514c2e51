"""A person's values for an item."""

import math
from typing import NamedTuple

from fanout_core.store.connection.database import Database

_LONG = 120.0  # Seconds. The results that an earlier revision stored have to be read.


class Stored(NamedTuple):
    """The version of an item's data, and its correction as JSON."""

    version: int
    correction: str | None


def read(db: Database, task_id: int, position: int) -> Stored | None:
    rows = db.rows(
        """SELECT version, correction::text FROM fanout.item
           WHERE task_id = %(task)s AND position = %(position)s
               AND EXISTS (SELECT FROM fanout.task WHERE id = %(task)s)""",
        {"task": task_id, "position": position},
    )
    return Stored(*rows[0]) if rows else None


def replace(db: Database, task_id: int, position: int, before: Stored, after: str | None, line: str) -> bool:
    """Store `after`, and put `line` in the task's log. Returns false if the item is no longer as it was `before`."""
    [(replaced,)] = db.write(
        "SELECT fanout.correct_item(%(task)s, %(position)s, %(version)s, %(correction)s, %(after)s, %(line)s)",
        before._asdict() | {"task": task_id, "position": position, "after": after, "line": line},
        deadline=math.inf,  # It waits for any other edit of the task.
    )
    return bool(replaced)


def to_check(db: Database, task_id: int) -> tuple[int, int]:
    """How many answers are still to check, and in how many items."""
    [(answers, items)] = db.rows(
        """SELECT coalesce(sum(n), 0)::integer, count(*) FILTER (WHERE n > 0) FROM (
               SELECT fanout.to_check(warned, result, correction) FROM fanout.item
               WHERE task_id = %(task)s AND state = 'succeeded' AND warned IS NOT NULL OFFSET 0) each(n)""",
        {"task": task_id},
        deadline=_LONG,
    )
    return answers, items
