"""A process's own look at whether it is getting its work done.

It looks from the main thread, and never at handlers. So a long handler is no trouble, and while one keeps the GIL
nothing is reported at all.
"""

import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from fanout_core.model.stall import StallCause
from fanout_core.store.connection import liveness

_HELD_UP = 0.5  # Seconds between two looks that mean the other threads could not run either.
_STARTED_LATER = ("fanout-timeouts", "fanout-watchdog")


class Trouble(NamedTuple):
    """It is known to have lasted from `since` to `until`, on the monotonic clock that all processes share."""

    cause: StallCause
    message: str
    since: float
    until: float


class SelfCheck:
    """`threads` are those that must live until the process drains. `patience` is how long an answer may take."""

    def __init__(self, threads: Iterable[threading.Thread], patience: float) -> None:
        self._threads = set(threads)
        self._patience = patience
        self._looked_at = self._running_since = time.monotonic()
        self._lost: Trouble | None = None

    def trouble(self, draining: bool) -> Trouble | None:
        """The trouble that has lasted longest, if there is any. Call it several times a second."""
        now = time.monotonic()
        if now - self._looked_at > _HELD_UP:
            self._running_since = now
        self._looked_at = now
        if not (draining or self._lost):
            self._lost = self._lost_thread(now)
        troubles = filter(None, (self._trouble_of(effort, now) for effort in liveness.efforts()))
        return self._lost or max(troubles, key=lambda each: each.until - each.since, default=None)

    def _lost_thread(self, now: float) -> Trouble | None:
        self._threads.update(each for each in threading.enumerate() if each.name in _STARTED_LATER and each.is_alive())
        for thread in self._threads:
            if not thread.is_alive():
                return Trouble("lost_thread", f"a process has lost its thread {thread.name}", now, now)
        return None

    def _trouble_of(self, effort: liveness.Effort, now: float) -> Trouble | None:
        asked_at = max(effort.running_since or now, self._running_since)
        if now - asked_at > self._patience:
            return Trouble("no_reply", "a process is getting no answer from the database", asked_at, now)
        if effort.stall:
            return Trouble(*effort.stall, effort.first_failed_at, effort.failed_at)
        return None
