"""A Dramatiq Worker for one task, on threads of the program that wants it done.

It claims by its task's range of ids, so it needs no index, but each claim steps over the task's delayed messages.
"""

import dramatiq


class TaskWorker(dramatiq.Worker):
    """It claims nothing but its task's messages."""

    def __init__(self, broker: dramatiq.Broker, task_id: int, threads: int) -> None:
        super().__init__(broker, worker_threads=threads, worker_timeout=100)  # type: ignore[no-untyped-call]
        self.task_id = task_id
