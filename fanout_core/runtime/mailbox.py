"""A queue between threads that takes no lock while it is busy."""

import threading
from collections import deque
from contextlib import suppress
from queue import Empty
from typing import Generic, TypeVar

T = TypeVar("T")

_WORTH_GATHERING = 4  # A lone caller, who may send two items for each answer, never waits.


class Mailbox(Generic[T]):
    """queue.Queue locks on every call, and on Python 3.11 SimpleQueue.get can sleep for ever despite its timeout."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        # Each sleeps on a lock of its own. Whoever takes that from this list releases it, so it is woken only once.
        self._sleepers: list[threading.Lock] = []
        self._wanted = 0

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._sleepers and len(self._items) >= self._wanted:
            with suppress(IndexError):
                self._sleepers.pop().release()

    def gather(self, coming: int, seconds: float) -> None:
        """Wait for so many more items, but no longer than `seconds`. Only a mailbox's sole reader may do so.

        Threads that one statement has served then share the next one too, instead of drifting into ever smaller sets.
        """
        wanted = len(self._items) + coming
        if coming and wanted >= _WORTH_GATHERING:
            self._wanted = wanted
            self._sleep(wanted, seconds)
            self._wanted = 0

    def get(self, timeout: float = 0) -> T:
        """Raises Empty after `timeout` seconds, or sooner if another thread took the item that woke this one."""
        if not self._items:
            self._sleep(1, timeout)
        try:
            return self._items.popleft()
        except IndexError:
            raise Empty from None

    def _sleep(self, wanted: int, seconds: float) -> None:
        lock = threading.Lock()
        lock.acquire()
        self._sleepers.append(lock)  # Before the second look, so that a put in between is either seen or wakes it.
        if len(self._items) >= wanted or not lock.acquire(timeout=max(seconds, 0)):
            with suppress(ValueError):
                self._sleepers.remove(lock)
