"""A run's timeout, as far as its own process can enforce it. The supervisor deals with a run that does not unwind."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from fanout_core.broker.board import Board
from fanout_core.vocabulary.errors import TimedOut

_TICK = 0.05

_running: set["Timer"] = set()


class Timer:
    """Raises TimedOut, once, in the thread that made it. Dramatiq's TimeLimit cannot be paused for a limit's wait."""

    fired = False

    def __init__(self, board: Board, entry: int, timeout: float) -> None:
        self._board = board
        self._entry = entry
        self._deadline = time.monotonic() + timeout
        self._thread = threading.get_ident()
        self._lock = threading.Lock()
        self._armed = False
        self._pauses = 0
        self._left = 0.0
        self._cancel: Callable[[], object] | None = None

    def start(self) -> None:
        _start_watching()
        self._armed = True
        _running.add(self)

    def stop(self) -> None:
        """TimedOut may still land inside this call, but never after it has returned."""
        with self._lock:
            self._armed = False
        _running.discard(self)
        if self.fired:
            _raise_in(self._thread, None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock. That also keeps TimedOut out of Fanout's own waits and writes."""
        with self._lock:
            self._pauses += 1
            if self._pauses == 1 and not self.fired:
                self._left = self._deadline - time.monotonic()
                self._move_deadline(math.inf)
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if not self._pauses and not self.fired:
                    self._move_deadline(time.monotonic() + self._left)

    def cancel_with(self, cancel: Callable[[], object] | None) -> None:
        """While the run is a coroutine, a timeout calls `cancel` instead."""
        with self._lock:
            self._cancel = cancel

    def _move_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        # A thread that outlives its run must not write to an entry that another claim has by now.
        if self._armed:
            self._board.move_deadline(self._entry, deadline)

    def check(self, now: float) -> None:
        with self._lock:
            if self._armed and not self.fired and now > self._deadline:
                self.fired = True
                if self._cancel:
                    self._cancel()
                else:
                    _raise_in(self._thread, TimedOut)


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """None withdraws an exception that the thread has not met yet."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind) if kind else None)


@cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="fanout-timeouts", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(_TICK)
        for timer in list(_running):
            timer.check(time.monotonic())
