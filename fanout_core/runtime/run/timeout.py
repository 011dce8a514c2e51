"""A run's timeout, as far as its own process can enforce it. The supervisor deals with a run that does not unwind."""

import asyncio
import ctypes
import logging
import math
import operator
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import compress
from types import FrameType
from typing import Any, TypeVar

from fanout_core.model.errors import TimedOut
from fanout_core.runtime.shared_state import UNWIND, SharedState

T = TypeVar("T")

_TICK = 0.05
# An exception from another thread can land between taking a lock and the code that frees it, so none is sent to these.
_PROTECTED = ("fanout_core", "logging", "structlog")

_watched: set["Timeout"] = set()
_late: dict[int, "Timeout"] = {}  # By thread, those that have expired and have not been raised yet.
_unwatched = threading.Lock()  # The first run takes it for good, and starts the watcher.


class Timeout:
    """Stops the user's code once: it cancels a coroutine, or raises TimedOut in the thread that made the timeout.

    Dramatiq's TimeLimit cannot be paused for a limit's wait, and raises in any code.
    `on_expiry` is called from another thread, with `lock` held.
    """

    expired = False
    _running = True  # The user's code has not been stopped, and has not ended.
    _left_behind = False
    _pauses = 0
    _remaining = 0.0
    _task: "asyncio.Task[Any] | None" = None
    # Of all runs: the deadline of the latest to end after its timeout, and when it did.
    _last_unwound = (math.inf, 0.0)

    def __init__(self, seconds: float, shared: SharedState, entry: int, on_expiry: Callable[[], object]) -> None:
        self.lock = threading.RLock()
        self._deadline = time.monotonic() + seconds
        self._shared = shared
        self._entry = entry
        self._on_expiry: Callable[[], object] | None = on_expiry
        self._thread = threading.get_ident()

    def start(self) -> None:
        if _unwatched.acquire(blocking=False):
            _start_watching()
        _watched.add(self)

    def detach(self) -> None:
        """Say that the run has no thread, so that only its coroutine is ever stopped."""
        self._thread = -id(self)

    def call(self, fn: Callable[..., T], *arguments: object) -> T:
        """Call the user's code. TimedOut is sent only to what runs above this frame."""
        try:
            return fn(*arguments)
        finally:
            _let_a_pending_exception_land()

    async def wait_for(self, awaitable: Awaitable[T]) -> T:
        """Await the user's code, which is cancelled at the deadline."""
        self._task = asyncio.current_task()
        try:
            return await awaitable
        finally:
            self._task = None

    def is_handlers_own(self) -> bool:
        """Whether this is the task or the thread that the handler was called in."""
        return (
            asyncio.current_task() is self._task
            if asyncio._get_running_loop()
            else threading.get_ident() == self._thread
        )

    def pause(self, change: int) -> None:
        """Add 1 to the reasons for which the clock stands still, or take 1 away."""
        with self.lock:
            stood = self._pauses > 0
            self._pauses += change
            if stood == (self._pauses > 0):
                return
            if not stood:
                self._remaining = self._deadline - time.monotonic()
            self._deadline = time.monotonic() + self._remaining if stood else math.inf
            if not self._left_behind:  # The entry may be another claim's by now.
                self._shared.move_deadline(self._entry, self._deadline)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause(1)
        try:
            yield
        finally:
            self.pause(-1)

    def stand_still(self, answer: Future[T]) -> Future[T]:
        """Stop the clock until the database has answered, so that its outage costs the run nothing but time."""
        if not answer.done():
            self.pause(1)
            answer.add_done_callback(lambda _: self.pause(-1))
        return answer

    def disarm(self) -> bool:
        """Stop no code from now on. Returns whether it still could have."""
        with self.lock:
            running, self._running = self._running, False
            if running and self.expired:
                _late.pop(self._thread, None)
            if self.expired:
                Timeout._last_unwound = self._deadline, time.monotonic()
            return running

    def leave_behind(self) -> None:
        """The run is over, and some of its calls are not. If they outlast the timeout, the process is replaced."""
        self._left_behind = True
        self._deadline = max(self._deadline, time.monotonic())

    def stop(self) -> None:
        self._left_behind = True
        self._on_expiry = None  # Or the run would wait for the garbage collector.
        _watched.discard(self)

    def _check(self, now: float) -> None:
        with self.lock:
            if now <= self._deadline or self._on_expiry is None:
                return
            first, self.expired = not self.expired, True
            if self._running:
                self._stop_users_code()
            if first:  # Not sooner, or a handler that this wakes would be cancelled again in its clean-up.
                self._on_expiry()
            deadline, unwound_at = Timeout._last_unwound
            if not self._left_behind and deadline < self._deadline + UNWIND and unwound_at > self._deadline:
                # Thousands that time out together take turns to unwind, and none is hung while that goes on.
                self._shared.move_deadline(self._entry, unwound_at)
            if self._left_behind and now > self._deadline + UNWIND:
                self._shared.report_hung()
                self.stop()

    def _stop_users_code(self) -> None:
        _late[self._thread] = self
        if task := self._task:
            with suppress(RuntimeError):  # The loop has closed, as an inline worker's does when its grace runs out.
                task.get_loop().call_soon_threadsafe(self._cancel)
        elif _raise_in_users_code(self._thread):
            self.disarm()

    def _cancel(self) -> None:
        if self._task and self.disarm():
            self._task.cancel()


def any_run_under_way() -> bool:
    return bool(_watched)


def raise_if_late() -> None:
    """Raise this thread's TimedOut, if it is due. Code that is seldom found outside Fanout's gets it this way."""
    if (timeout := _late.get(threading.get_ident())) and timeout._task is None and timeout.disarm():
        raise TimedOut


def _raise_in_users_code(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    if not _is_users(frame, _PROTECTED):
        return False
    # Look again and send in one chain of C calls. With no bytecode between them, the thread cannot move on meanwhile.
    frames_now = map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames]))
    unmoved = compress([ctypes.c_ulong(thread)], map(operator.is_, frames_now, [frame]))
    return any(map(ctypes.pythonapi.PyThreadState_SetAsyncExc, unmoved, [ctypes.py_object(TimedOut)]))


def _is_users(frame: FrameType | None, protected: tuple[str, ...]) -> bool:
    """Whether the frames from this one down to a Timeout.call are all outside the `protected` packages."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in protected:
        frame = frame.f_back
        if frame and frame.f_code is Timeout.call.__code__:
            return True
    return False


def _let_a_pending_exception_land() -> None:
    """An exception sent to a thread lands when it enters a function, at the latest.

    Withdrawing it instead leaves a flag set in CPython 3.11, on which a profiler or a debugger spins for ever.
    """


def _start_watching() -> None:
    make_record = logging.getLogRecordFactory()

    def make_record_unless_late(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        """A loop that only logs gives up the GIL only inside `logging`, so the watcher would never find it outside."""
        if _late and _is_users(sys._getframe(1), ("fanout_core",)):
            raise_if_late()
        return make_record(*arguments, **keywords)

    logging.setLogRecordFactory(make_record_unless_late)
    threading.Thread(target=_watch, name="fanout-timeouts", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(_TICK)
        _check_all(time.monotonic())


def _check_all(now: float) -> None:
    for timeout in [each for each in list(_watched) if each._deadline < now]:
        timeout._check(now)
