"""What a program that runs one task by itself reads and writes."""

import math

from fanout_core.store.connection.database import Database, Executor
from fanout_core.store.task import tasks

_INTERRUPTED = "its run was interrupted"


def interrupt(db: Database, task_id: int) -> None:
    """Pause a task in such a way that `carry_on` resumes it."""
    db.write("SELECT fanout.pause_for(%(id)s, %(why)s)", {"id": task_id, "why": _INTERRUPTED})
    while tasks.clear_batch(db, task_id):
        pass


def carry_on(db: Database, task_id: int) -> None:
    """Resume a task if it was `interrupt` that paused it."""
    db.write("SELECT fanout.resume_from(%(id)s, %(why)s)", {"id": task_id, "why": _INTERRUPTED})


def give_to_workers(db: Database, task_id: int) -> None:
    """Let the workers take a task that a script made, with their own code."""
    db.write("SELECT fanout.give_to_workers(%(id)s)", {"id": task_id}, deadline=math.inf)


def is_at_rest(db: Executor, task_id: int) -> bool:
    """Whether a task is paused, and nothing of it runs."""
    return bool(db.rows("SELECT fanout.is_at_rest(%(id)s)", {"id": task_id})[0][0])


def hosts_serving(db: Executor, task_id: int) -> list[str]:
    """The host of each live worker that takes this task's items."""
    rows = db.rows(
        """SELECT w.host FROM fanout.task t JOIN fanout.worker w ON fanout.serves(w, t)
           WHERE t.id = %(id)s AND w.actors ? (t.job || '.child') AND w.expires_at > now() AND NOT w.draining
           ORDER BY w.host""",
        {"id": task_id},
    )
    return [host for (host,) in rows]


def deployed_bounds(db: Executor) -> dict[tuple[str, str], tuple[float, float, float]]:
    """By kind and name, the concurrency, rate and period that a deployment has declared."""
    rows = db.rows(
        """SELECT kind, name, declared_concurrency, declared_rate, declared_period
           FROM fanout.allowance JOIN fanout.deployed_name USING (kind, name)"""
    )
    return {(kind, name): (concurrency, rate, period) for kind, name, concurrency, rate, period in rows}


def forget_deployments(db: Database) -> None:
    """Let tasks' workers declare whatever no live worker does."""
    db.write(
        """SELECT fanout.lock_declarations();
           DELETE FROM fanout.deployed_name n WHERE NOT EXISTS (
               SELECT FROM fanout.worker w LEFT JOIN fanout.declaration d ON d.worker_id = w.id
               WHERE w.task_id IS NULL
                   AND ((d.kind, d.name) = (n.kind, n.name) OR (n.kind = 'job' AND w.job_queues ? n.name)))"""
    )
