"""Changing a task after its submission."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fanout_core.model.encoding import MAX_ITEMS
from fanout_core.store import arrays
from fanout_core.store.database import BY_INDEX, Database, Executor
from fanout_core.store.tasks import ITEM_ARRAYS, ItemBatch

_LONG = 600.0  # Seconds, for a statement that may go through all ten million items of a task.

_STAGE = """
    INSERT INTO fanout.incoming
    SELECT generate_series(%(start)s, %(end)s - 1), unnest(%(keys)s::text[]), unnest(%(data)s::json[])"""

# The commit goes in the same request, so that a client that stalls cannot keep the task's row.
# Only a request's last result comes back, so the reply waits in a setting.
_ADD = """
    SELECT set_config('fanout.added', json_build_array(refusal, changed)::text, false)
    FROM fanout.add_items(%(task)s, %(token)s, %(remote)s, %(most)s);
    COMMIT; SELECT current_setting('fanout.added')::json"""


class Reply(NamedTuple):
    """Why an edit was refused, in a word of functions/editing.sql, or else how many items it changed."""

    refusal: str | None
    changed: int


class Relisting(NamedTuple):
    """`served` says that a live worker can do it now. `added` and `error` say how the latest one ended."""

    wanted: bool
    served: bool
    added: int | None
    error: str | None


class Submitted(NamedTuple):
    """What a rerun starts from. `total` is None unless the items have been listed, and `params` is JSON text."""

    job: str
    total: int | None
    params: str
    remote: bool
    priority: int
    max_failed: int | str | None
    group: str | None
    budget: dict[str, str] | None
    sample: int | None


def add(db: Database, task_id: int, token: int | None, batches: Iterable[ItemBatch], *, remote: bool = False) -> Reply:
    """Append the items whose keys are new, all or none. A `token` is that of the claim that listed them."""
    with db.transaction(deadline=_LONG) as session:
        for batch in batches:
            session.rows(_STAGE, batch._asdict())
        [(reply,)] = session.rows(_ADD, {"task": task_id, "token": token, "remote": remote, "most": MAX_ITEMS})
    return Reply(*reply)


def request_listing(db: Database, task_id: int) -> Reply:
    return _edit(db, "request_listing(%(task)s)", task=task_id)


def relisting(db: Executor, task_id: int) -> Relisting | None:
    rows = db.rows(
        """SELECT relisting, state <> 'paused' AND EXISTS (
                   SELECT FROM fanout.worker
                   WHERE fanout.serves(worker, t) AND actors ? (t.job || '.relister')
                       AND expires_at > now() AND NOT draining),
               relisted, relist_error
           FROM fanout.task t WHERE id = %(task)s""",
        {"task": task_id},
    )
    return Relisting(*rows[0]) if rows else None


def positions(db: Database, task_id: int, keys: Collection[str]) -> dict[str, int]:
    """Where those of the keys are that the task has. Keys have no index, so this may read all its items, once."""
    rows = db.rows(
        f"""{BY_INDEX} SELECT key, position FROM fanout.item
           WHERE task_id = %(task)s AND key = ANY (%(keys)s::text[])
               AND (SELECT frozen FROM fanout.task WHERE id = %(task)s)
           LIMIT %(count)s""",
        {"task": task_id, "keys": arrays.texts(list(keys)), "count": len(keys)},
        deadline=_LONG,
    )
    return {row[0]: row[1] for row in rows}


def redo(db: Database, task_id: int, at: Iterable[int], refresh: list[str]) -> Reply:
    return _edit(
        db,
        "redo_items(%(task)s, %(positions)s, %(refresh)s)",
        task=task_id,
        positions=arrays.plain(sorted(at)),
        refresh=arrays.texts(refresh) if refresh else None,
    )


def delete(db: Database, task_id: int) -> Reply:
    """Remove the task from view. Its rows are then deleted by `purge_batch`, or by the next sweep."""
    return _edit(db, "delete_task(%(task)s)", task=task_id)


def purge_batch(db: Database, task_id: int) -> bool:
    """Delete one batch of deleted tasks' rows, unless none of this task's is left. Returns whether it did."""
    return db.write(
        "SELECT fanout.purge_discarded() FROM fanout.discarded WHERE task_id = %(id)s", {"id": task_id}
    ) == [(True,)]


def has_items(db: Executor, task_id: int, total: int, batches: Iterable[ItemBatch]) -> bool:
    """Whether these `total` items are all that the task has, or all that it was submitted with."""
    sql = "SELECT %(total)s IN (total, total - added_items) FROM fanout.task WHERE id = %(task)s"
    return db.rows(sql, {"task": task_id, "total": total}) == [(True,)] and all(
        db.rows(f"SELECT fanout.has_items(%(task)s, %(start)s, {ITEM_ARRAYS})", {"task": task_id} | batch._asdict())[0][
            0
        ]
        for batch in batches
    )


def has_items_of(db: Executor, task_id: int, source: int) -> bool:
    """Whether the task has each item of the task `source`."""
    items = "SELECT key, md5(data::text) FROM fanout.item WHERE task_id ="
    return not db.rows(
        f"SELECT 1 FROM ({items} %(source)s EXCEPT {items} %(task)s) lacking LIMIT 1",
        {"task": task_id, "source": source},
    )


def submitted(db: Executor, task_id: int) -> Submitted | None:
    rows = db.rows(
        """SELECT job, CASE WHEN frozen THEN total END, params::text, remote, priority,
               coalesce(to_json(max_failed), to_json(trim_scale(max_failed_percent) || '%%')), group_name,
               fanout.amounts_as_text(budget), first_sample
           FROM fanout.task WHERE id = %(task)s""",
        {"task": task_id},
    )
    return Submitted(*rows[0]) if rows else None


def _edit(db: Database, call: str, **values: object) -> Reply:
    # It takes as long as its items need, or as another edit of the task does.
    return Reply(*db.write(f"SELECT * FROM fanout.{call}", values, deadline=math.inf)[0])
