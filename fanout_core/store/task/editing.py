"""Changing a task after its submission."""

import json
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from fanout_core.model.encoding import MAX_ITEMS
from fanout_core.model.states import Changed
from fanout_core.model.words import some_keys
from fanout_core.store.connection import arrays
from fanout_core.store.connection.caller_transaction import CallerTransaction
from fanout_core.store.connection.database import BY_INDEX, Database, Executor
from fanout_core.store.task.tasks import ECONOMY, ITEM_ARRAYS, ItemBatch, NewTask

OTHER_DATA = "the task has other data under "  # How the refusal of changed items begins.
_LONG = 600.0  # Seconds, for a statement that may go through all ten million items of a task.

_STAGE = f"SELECT fanout.stage_items(%(start)s, {ITEM_ARRAYS})"

# The commit goes in the same request, so that a client that stalls cannot keep the task's row.
# Only a request's last result comes back, so the reply waits in a setting.
_ADD = """
    SELECT set_config('fanout.added', json_build_array(refusal, changed, keys)::text, false)
    FROM fanout.add_items(%(task)s, %(token)s, %(remote)s, %(most)s, %(changed)s);
    COMMIT; SELECT current_setting('fanout.added')::json"""


class Reply(NamedTuple):
    """Why an edit was refused, in a word of functions/editing.sql, or else how many items it changed."""

    refusal: str | None
    changed: int
    keys: list[str] | None = None

    def other_data(self) -> str:
        """The refusal "changed" in words."""
        return (
            f"{OTHER_DATA}{some_keys(self.keys or [], self.changed)}, so nothing was added; "
            'set changed to "replace" to run such items afresh, or to "keep" to skip them'
        )


class Relisting(NamedTuple):
    """`served` says that a live worker can do it now. `added` and `error` say how the latest one ended."""

    wanted: bool
    served: bool
    added: int | None
    error: str | None


class Submitted(NamedTuple):
    """How a task was submitted. `total` is None unless the items have been listed, and `params` is JSON text."""

    job: str
    total: int | None
    params: str
    remote: bool
    priority: int
    max_failed: int | str | None
    group: str | None
    budget: dict[str, str] | None
    sample: int | None
    refresh: list[str] | None
    lists: bool | None
    script_only: bool
    economy: bool | float


def add(
    db: Database,
    task_id: int,
    token: int | None,
    batches: Iterable[ItemBatch],
    *,
    remote: bool = False,
    changed: Changed = "refuse",
) -> Reply:
    """Append the new items, all or none. A `token` is that of the claim that listed them.

    A listing goes by the `changed` that `request_listing` was given.
    """
    with db.transaction(deadline=_LONG) as session:
        for batch in batches:
            session.rows(_STAGE, batch._asdict())
        values = {"task": task_id, "token": token, "remote": remote, "most": MAX_ITEMS, "changed": changed}
        [(reply,)] = session.rows(_ADD, values)
    return Reply(*reply)


def preview(db: Database, task_id: int, batches: Iterable[ItemBatch], named: int) -> dict[str, tuple[int, list[str]]]:
    """How many of the items are "new", "same" and "changed", with so many keys of each."""
    with db.transaction(deadline=_LONG) as session:
        for batch in batches:
            session.rows(_STAGE, batch._asdict())
        rows = session.rows(
            "SELECT * FROM fanout.preview_items(%(task)s, %(named)s)", {"task": task_id, "named": named}
        )
    return {kind: (count, keys) for kind, count, keys in rows}


def request_listing(db: Database, task_id: int, changed: Changed) -> Reply:
    return _edit(db, "request_listing(%(task)s, %(changed)s)", task=task_id, changed=changed)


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
    """Where those of the keys are that the task has."""
    rows = db.rows(
        f"""{BY_INDEX} SELECT key, position FROM unnest(%(keys)s::text[]) key, fanout.position_of(%(task)s, key)
           WHERE (SELECT frozen FROM fanout.task WHERE id = %(task)s)""",
        {"task": task_id, "keys": arrays.texts(list(keys))},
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


def has_items(db: Database | CallerTransaction, task_id: int, given: Iterable[ItemBatch] | int) -> bool:
    """Whether the task has these items, or those of the task `given`, and was submitted with no others."""
    with db.transaction(deadline=_LONG) as session:
        if isinstance(given, int):
            session.rows(
                """WITH staged AS (
                       INSERT INTO fanout.incoming (number, key, data)
                       SELECT position, key, data FROM fanout.item WHERE task_id = %(source)s) SELECT 1""",
                {"source": given},
            )
        else:
            for batch in given:
                session.rows(_STAGE, batch._asdict())
        return bool(session.rows("SELECT fanout.has_incoming(%(task)s)", {"task": task_id})[0][0])


def resubmit(db: Database | CallerTransaction, task_id: int, new: NewTask, budget: dict[str, str] | None) -> None:
    """Give a task the priority and the bounds of another submission of its key."""
    db.write(
        """SELECT 1 FROM fanout.resubmit_task(%(task)s, %(priority)s, %(max_failed)s,
               CAST(CAST(%(max_failed_percent)s AS float8) AS numeric), %(budget)s)""",
        vars(new) | {"task": task_id, "budget": None if budget is None else json.dumps(budget)},
        deadline=_LONG,
    )


def data_of(db: Database, task_id: int, keys: Collection[str]) -> dict[str, Any]:
    """The data that the task has under these keys."""
    rows = db.rows(
        f"""{BY_INDEX} SELECT key, (SELECT data FROM fanout.item WHERE task_id = %(task)s AND position = found.position)
           FROM unnest(%(keys)s::text[]) key, fanout.position_of(%(task)s, key) found""",
        {"task": task_id, "keys": arrays.texts(list(keys))},
        deadline=_LONG,
    )
    return {row[0]: row[1] for row in rows}


def submitted(db: Executor, task_id: int) -> Submitted | None:
    rows = db.rows(
        f"""SELECT job, CASE WHEN frozen THEN total END, params::text, remote, priority,
               coalesce(to_json(max_failed), to_json(trim_scale(max_failed_percent) || '%%')), group_name,
               fanout.amounts_as_text(budget), first_sample, refresh, lists, script_only, {ECONOMY}
           FROM fanout.task WHERE id = %(task)s""",
        {"task": task_id},
    )
    return Submitted(*rows[0]) if rows else None


def _edit(db: Database, call: str, **values: object) -> Reply:
    # It takes as long as its items need, or as another edit of the task does.
    return Reply(*db.write(f"SELECT * FROM fanout.{call}", values, deadline=math.inf)[0])
