"""Whether each thread that works with the database is getting anywhere. A supervised process reports on it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fanout_core.model.stall import Stall
from fanout_core.store.connection import connecting


class Effort(NamedTuple):
    """A thread's attempts since its last success. Times are monotonic, and each is when an attempt began."""

    running_since: float | None = None  # None between two attempts.
    stall: Stall | None = None  # Why the last one failed.
    first_failed_at: float = 0.0  # For that cause.
    failed_at: float = 0.0


_efforts: dict[threading.Thread, Effort] = {}


@contextmanager
def attempt() -> Iterator[None]:
    """Wrap one try of something that this thread repeats until it succeeds. Waiting for work belongs outside."""
    thread, now = threading.current_thread(), time.monotonic()
    before = _efforts.get(thread, Effort())
    _efforts[thread] = Effort(now, *before[1:])
    try:
        yield
    except Exception as error:
        stall = connecting.stall_from(error)
        same = before.stall is not None and before.stall.cause == stall.cause
        _efforts[thread] = Effort(None, stall, before.first_failed_at if same else now, now)
        raise
    else:
        give_up()


def give_up() -> None:
    """Say that this thread is no longer trying."""
    _efforts.pop(threading.current_thread(), None)


def efforts() -> list[Effort]:
    return [effort for thread, effort in _efforts.copy().items() if thread.is_alive()]
