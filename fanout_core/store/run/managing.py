"""The manager's writes. Each is safe to repeat, and returns None once the manager's claim no longer stands."""

import math

from fanout_core.store.connection.database import Database
from fanout_core.store.task.tasks import ItemBatch

DISPATCH_BATCH = 1000  # What the SQL gives fanout.dispatch_batch.


def restart_listing(db: Database, task_id: int, token: int) -> bool | None:
    """Delete one batch of what an earlier manager had listed. Returns whether more is left."""
    more: bool | None = db.write(
        "SELECT fanout.restart_listing(%(task)s, %(token)s)", {"task": task_id, "token": token}
    )[0][0]
    return more


def store_listed(db: Database, task_id: int, token: int, batch: ItemBatch) -> bool | None:
    """Store a batch of items. The last one fixes the total."""
    stored: bool | None = db.write(
        "SELECT fanout.store_listed(%(task)s, %(token)s, %(start)s, %(keys)s, %(data)s, %(last)s)",
        {"task": task_id, "token": token} | batch._asdict(),
    )[0][0]
    return stored


def awaits_orders(db: Database, task_id: int, token: int) -> bool:
    """Whether some answers that the task would inherit are still in providers' batches."""
    return bool(db.write("SELECT fanout.awaits_orders(%(task)s)", {"task": task_id}, deadline=math.inf)[0][0])


def inherit(db: Database, task_id: int, token: int) -> bool:
    """Copy the answers that the task inherits. The task's row is taken only afterwards, since this may take long."""
    db.write("SELECT fanout.inherit_answers(%(task)s)", {"task": task_id}, deadline=math.inf)
    db.write("UPDATE fanout.task SET inherits = NULL WHERE id = %(task)s", {"task": task_id})
    return True


def dispatch(db: Database, task_id: int, token: int) -> int | None:
    """Enqueue the next batch of children. Returns how many positions are left."""
    left: int | None = db.write("SELECT fanout.dispatch(%(task)s, %(token)s)", {"task": task_id, "token": token})[0][0]
    return left
