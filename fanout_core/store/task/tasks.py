"""Creating, reading and steering tasks."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from fanout_core.model import money
from fanout_core.model.encoding import check_key
from fanout_core.model.errors import InvalidInput, NotFound
from fanout_core.model.frames import ColumnTypes
from fanout_core.model.parsing import check_group, check_name
from fanout_core.model.states import TaskState
from fanout_core.model.values import AMOUNT_FIELDS, TaskStatus
from fanout_core.store.connection import arrays
from fanout_core.store.connection.caller_transaction import CallerTransaction
from fanout_core.store.connection.database import Database, Executor, Row
from fanout_core.store.task import uploads

Action = Literal["pause", "resume", "cancel", "retry", "retry_failures"]

ECONOMY = "CASE WHEN economy < 'infinity' THEN to_json(economy) ELSE to_json(economy IS NOT NULL) END"
_COMPUTED = {
    "id": "t.id::text",
    "group": "t.group_name",
    "spent": "t.spent::text",
    "projected": "CASE WHEN t.spent IS NOT NULL THEN fanout.projected(t)::text END",
    "budget": "t.budget::text",
    "economy": ECONOMY,
    "projected_with_economy": """CASE WHEN t.paused_by = 'sample' AND t.economy IS NULL
        THEN fanout.projected_with_economy(t)::text END""",
    "parent": "t.parent_id::text",
    "parent_item": "CASE WHEN t.parent_id IS NOT NULL THEN fanout.parent_item(t) END",
    "rerun_of": "t.rerun_of::text",
    "has_subtasks": "t.maps",
    "total": "CASE WHEN t.frozen OR t.closed_at IS NOT NULL THEN t.total END",
}
_FIELDS = [field.name for field in fields(TaskStatus)]
STATUS_COLUMNS = ", ".join(_COMPUTED.get(name, f"t.{name}") for name in _FIELDS)

_COPY_BATCH = 5000
# The arrays of an ItemBatch. A caller's driver may be one, such as asyncpg, that takes no literal for an array.
ITEM_ARRAYS = "CAST(CAST(%(keys)s AS text) AS text[]), CAST(CAST(%(data)s AS text) AS json[])"
SUBMISSION = f"""fanout.submit_task(
        %(job)s, %(queue)s, %(key)s, %(priority)s, %(params)s, %(remote)s, %(max_failed)s,
        CAST(CAST(%(max_failed_percent)s AS float8) AS numeric), %(has_finish)s, %(total)s,
        {ITEM_ARRAYS}, %(options)s)"""
_CREATE = f"SELECT task_id, first_params FROM {SUBMISSION}"
_NOTE_TYPES = "UPDATE fanout.task SET column_types = %(types)s WHERE id = %(task)s RETURNING id"
_NOTE_SOURCE = """UPDATE fanout.task SET
        rerun_of = %(source)s, column_types = (SELECT column_types FROM fanout.task WHERE id = %(source)s)
    WHERE id = %(task)s RETURNING id"""


class ItemBatch(NamedTuple):
    """Items from position `start` up to `end`, as array literals."""

    start: int
    end: int
    last: bool
    keys: str
    data: str


@dataclass(frozen=True)
class NewTask:
    """`params` and `options` are JSON text; see fanout.submit_task. A `total` of None asks the manager to list."""

    job: str
    queue: str
    key: str | None
    priority: int
    params: str
    remote: bool
    max_failed: int | None
    max_failed_percent: float | None
    has_finish: bool
    total: int | None
    options: str = "{}"


@dataclass(frozen=True)
class TaskFilter:
    """None lets any value through. A task has failures if it failed, or any of its items or its `on_finish` did."""

    job: str | None = None
    state: TaskState | None = None
    key: str | None = None
    group: str | None = None
    has_failures: bool | None = None
    parent: int | None = None  # None lets only root tasks through.

    def __post_init__(self) -> None:
        if self.job is not None:
            check_name(self.job, "job")
        if self.key is not None:
            check_key(self.key)
        if self.group is not None:
            check_group(self.group)
        if not isinstance(self.has_failures, bool | None):
            problem = f"has_failures must be True, False or None, not {self.has_failures!r:.60}"
            raise InvalidInput(problem, "has_failures")


def create(
    db: Database | CallerTransaction,
    task: NewTask,
    first: ItemBatch,
    rest: Iterable[ItemBatch] | None,
    upload: str | None = None,
    types: ColumnTypes | None = None,
) -> tuple[int, str | None]:
    """Store a task with its items, its manager's message and its use of an upload, all or nothing.

    Returns its id and None or, if its key is taken, the first task's id and params.
    """
    values = vars(task) | first._asdict()
    if rest is None and upload is None and types is None:
        [(task_id, first_params)] = db.write(_CREATE, values)
        return task_id, first_params
    with db.transaction() as session:
        [(task_id, first_params)] = session.rows(_CREATE, values)
        if first_params is None:
            for batch in rest or ():
                insert_items(session, task_id, batch)
            if upload is not None:
                uploads.take(session, task_id, upload)
            if types is not None:
                session.rows(_NOTE_TYPES, {"task": task_id, "types": json.dumps(types)})
    return task_id, first_params


def create_copy(db: Database | CallerTransaction, task: NewTask, source: int) -> tuple[int, str | None]:
    """As `create`, with the first `task.total` items of the task `source`, which never leave the database."""
    total = task.total or 0
    with db.transaction() as session:
        shared = uploads.of_task(session, source)
        if status(session, source) is None:
            raise NotFound(f"task {source} was deleted while its items were being copied")
        options = json.dumps(json.loads(task.options) | {"rerun_of": source})
        [(task_id, first_params)] = session.rows(_CREATE, vars(task) | {"keys": "{}", "data": "{}", "options": options})
        start = 0
        while first_params is None and start < total:
            span = {"task": task_id, "source": source, "start": start, "end": min(start + _COPY_BATCH, total)}
            [(copied,)] = session.rows("SELECT fanout.copy_items(%(task)s, %(source)s, %(start)s, %(end)s)", span)
            if not copied:
                raise NotFound(f"task {source} was deleted while its items were being copied")
            start += copied
        if first_params is None:
            session.rows(_NOTE_SOURCE, {"task": task_id, "source": source})
            for upload in shared:
                uploads.use(session, task_id, upload.id)
    return task_id, first_params


def insert_items(session: Executor, task_id: int, batch: ItemBatch) -> None:
    session.rows(f"SELECT fanout.insert_items(%(task)s, %(start)s, {ITEM_ARRAYS})", {"task": task_id} | batch._asdict())


def to_status(row: Row) -> TaskStatus:
    """Read STATUS_COLUMNS."""
    values = {
        name: value.astimezone(UTC) if isinstance(value, datetime) else value
        for name, value in zip(_FIELDS, row, strict=True)
    }
    amounts = {name: money.loads(values[name]) for name in AMOUNT_FIELDS}  # type: ignore[arg-type]
    return TaskStatus(**values | amounts | {"state": TaskState(values["state"])})  # type: ignore[arg-type]


def status(db: Executor, task_id: int) -> TaskStatus | None:
    rows = db.rows(f"SELECT {STATUS_COLUMNS} FROM fanout.task t WHERE id = %(id)s", {"id": task_id})
    return to_status(rows[0]) if rows else None


def column_types(db: Executor, task_id: int) -> ColumnTypes:
    """The types of the frame that a task was submitted with, if any."""
    rows = db.rows("SELECT column_types FROM fanout.task WHERE id = %(id)s", {"id": task_id})
    return (rows and rows[0][0]) or {}


def done(db: Executor, task_ids: Iterable[int]) -> dict[str, TaskStatus]:
    """Those of these tasks that have closed and whose `on_finish` has ended, by id."""
    rows = db.rows(
        f"""SELECT {STATUS_COLUMNS} FROM fanout.task t
            WHERE id = ANY (%(ids)s) AND closed_at IS NOT NULL AND NOT finishing""",
        {"ids": arrays.plain(task_ids)},
    )
    return {status.id: status for status in map(to_status, rows)}


def page(
    db: Executor, wanted: TaskFilter, *, before: int | None, limit: int, columns: str = STATUS_COLUMNS
) -> list[TaskStatus]:
    """Tasks with ids below `before`, newest first."""
    rows = db.rows(
        f"""SELECT {columns} FROM fanout.task t
            WHERE (%(before)s IS NULL OR t.id < %(before)s)
                AND (%(job)s IS NULL OR job = %(job)s) AND (%(state)s IS NULL OR state = %(state)s)
                AND (%(key)s IS NULL OR key = %(key)s) AND (%(group)s IS NULL OR group_name = %(group)s)
                AND {"parent_id IS NULL" if wanted.parent is None else "parent_id = %(parent)s"}
                AND (%(has_failures)s IS NULL
                    OR (failed > 0 OR state = 'failed' OR finish_error IS NOT NULL) = %(has_failures)s)
            ORDER BY t.id DESC LIMIT %(limit)s""",
        vars(wanted) | {"before": before, "limit": limit},
    )
    return [to_status(row) for row in rows]


def root_above(db: Executor, task_id: int) -> int | None:
    """The root of a subtask, and None for any other task."""
    rows = db.rows("SELECT root_id FROM fanout.task WHERE id = %(id)s", {"id": task_id})
    return rows[0][0] if rows else None


def control(db: Database, task_id: int, action: Action, refresh: Sequence[str] = ()) -> tuple[TaskState | None, bool]:
    """Apply a user's action. Returns the state that it met (None for no such task), and whether that allowed it."""
    # A retry resets all its items in one statement, however many they are. Nothing else wants a closed task's row.
    [(state, allowed)] = db.write(
        "SELECT * FROM fanout.control_task(%(id)s, %(action)s, %(refresh)s)",
        {"id": task_id, "action": action, "refresh": arrays.texts(list(refresh)) if refresh else None},
        deadline=math.inf if action.startswith("retry") else 30,
    )
    return state and TaskState(state), bool(allowed)


def resume_with_budget(db: Database, task_id: int, budget: money.Amounts) -> tuple[TaskState | None, bool]:
    """Replace the budget, and resume. Returns what `control` does."""
    [(state, allowed)] = db.write(
        "SELECT * FROM fanout.resume_with_budget(%(id)s, %(budget)s)",
        {"id": task_id, "budget": json.dumps(money.as_text(budget))},
    )
    return state and TaskState(state), bool(allowed)


def clear_batch(db: Database, task_id: int) -> bool:
    """Remove one batch of a paused or cancelling task's waiting work. Returns whether more is left."""
    return bool(db.write("SELECT fanout.clear_task(%(id)s)", {"id": task_id})[0][0])


def clearing(db: Executor) -> list[int]:
    """The tasks that `clear_batch` has work on."""
    return [task_id for (task_id,) in db.rows("SELECT id FROM fanout.task WHERE clearing")]


def move_misplaced(db: Database) -> list[int]:
    """Move some of the unfinished tasks whose job is now on another queue, and return them."""
    misplaced = [task_id for (task_id,) in db.rows("SELECT fanout.misplaced_tasks()")]
    for task_id in misplaced:
        start = 0
        while start is not None:
            [(start,)] = db.write("SELECT fanout.move_task(%(id)s, %(start)s)", {"id": task_id, "start": start})
    return misplaced
