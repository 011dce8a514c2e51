"""Reading a task's items."""

from fanout_core.model import money
from fanout_core.model.states import ItemState
from fanout_core.model.values import ItemRecord
from fanout_core.store.connection.database import BY_INDEX, Executor, Row

_PAGE_BYTES = 4 * 1024 * 1024  # A page ends with the item that passes this, so large values keep memory flat.

_RUNNING = "ARRAY(SELECT position FROM fanout.queue WHERE owner IS NOT NULL AND task_id = %(task)s)"
# What a record has beyond its item's row. They cost a task that uses neither nothing.
EXTRA_COLUMNS = """
    CASE WHEN (SELECT spent IS NOT NULL FROM fanout.task WHERE id = %(task)s)
        THEN fanout.item_spent(%(task)s, position) END,
    CASE WHEN (SELECT has_on_item FROM fanout.task WHERE id = %(task)s)
        THEN fanout.on_item_error(%(task)s, position) END"""
_FILTERS = {
    None: "true",
    ItemState.PENDING: f"state = 'pending' AND position <> ALL ({_RUNNING})",
    ItemState.PROCESSING: f"state = 'pending' AND position = ANY ({_RUNNING})",
    ItemState.SUCCEEDED: "state = 'succeeded' AND (SELECT succeeded > 0 FROM fanout.task WHERE id = %(task)s)",
    ItemState.FAILED: "state = 'failed' AND error IS NOT NULL",
    ItemState.CANCELLED: "state = 'cancelled' AND (SELECT cancelled > 0 FROM fanout.task WHERE id = %(task)s)",
}


def page(
    db: Executor, task_id: int, *, state: ItemState | None, after: int, limit: int, with_data: bool = True
) -> list[ItemRecord]:
    """Up to `limit` items past position `after`, in order. Only an empty page means that there are no more."""
    data, data_bytes = ("data", "fanout.data_size(data_bytes, data)") if with_data else ("NULL", "0")
    rows = db.rows(
        f"""{BY_INDEX} SELECT key, {data}, CASE WHEN running THEN 'processing' ELSE state END, result, error,
                CASE WHEN running THEN retries + 1 ELSE attempts END, position, previous_result, correction,
                {EXTRA_COLUMNS}
            FROM (
                SELECT *, state = 'pending' AND position = ANY ({_RUNNING}) AS running,
                    sum(result_bytes + {data_bytes})
                        OVER (ORDER BY position ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
                FROM (
                    SELECT * FROM fanout.item
                    WHERE task_id = %(task)s AND position > %(after)s AND {_FILTERS[state]}
                        AND (SELECT frozen FROM fanout.task WHERE id = %(task)s)
                    ORDER BY position LIMIT %(limit)s
                ) candidates
            ) sized
            WHERE coalesce(bytes_before, 0) < {_PAGE_BYTES} ORDER BY position""",
        {"task": task_id, "after": after, "limit": limit},
    )
    return [to_record(task_id, row) for row in rows]


def data_at(db: Executor, task_id: int, position: int | None, version: int) -> Row | None:
    """An item's data, as a row of one value, unless that version of it is gone."""
    rows = db.rows(
        f"""{BY_INDEX} SELECT data FROM fanout.item
            WHERE task_id = %(task)s AND position = %(position)s AND version = %(version)s""",
        {"task": task_id, "position": position, "version": version},
    )
    return rows[0] if rows else None


def to_record(task_id: int, row: Row) -> ItemRecord:
    """Read an item's columns, as `page` selects them."""
    key, data, state, result, error, attempts, position, previous_result, correction, spent, on_item_error = row
    return ItemRecord(
        key,
        data,
        ItemState(state),
        result,
        error,
        attempts,
        position,
        str(task_id),
        money.loads(spent),
        on_item_error,
        previous_result,
        correction or {},
    )
