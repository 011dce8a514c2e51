"""A worker on threads of the calling process, for tests. With no supervisor, nothing can end a handler that blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import dramatiq

from fanout_core.api import Fanout

_GRACE = 25.0  # Seconds, unless FANOUT_GRACE is set. A failed test may leave a handler that waits for ever.


@contextmanager
def inline_worker(app: Fanout, threads: int = 8) -> Iterator[None]:
    """Run the app's jobs and actors for the length of the block."""
    worker = dramatiq.Worker(app.broker, worker_threads=threads, worker_timeout=20)
    worker.start()
    try:
        yield
    finally:
        settings = app.backend.settings
        worker.stop(int((settings.grace if "grace" in settings.model_fields_set else _GRACE) * 1000))
