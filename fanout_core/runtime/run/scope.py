"""What a handler has under way, and the one way in which that ends.

A call is a step, a function on one of Fanout's threads, or a limit's block. Each call uses the permits of the blocks in
which it began, and a permit is released when its last call ends. That may be after the item has its outcome.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from dramatiq.asyncio import EventLoopThread

from fanout_core.model.errors import Interrupted
from fanout_core.runtime.limits.client import LimitClient
from fanout_core.runtime.limits.permit import Permit
from fanout_core.runtime.run.timeout import Timeout
from fanout_core.runtime.shared_state import SharedState

T = TypeVar("T")
Kind = Literal["step", "thread", "block"]

current_scope: ContextVar["Scope | None"] = ContextVar("fanout_scope", default=None)
# For each thread or asyncio task, so that calls side by side in `gather` do not count as nested.
_enclosing: ContextVar[tuple["Call", ...]] = ContextVar("fanout_calls", default=())
_this_thread = threading.local()  # A pool thread's call. `to_thread` copies the context before that call exists.


class Call:
    """`runner` is what makes it: a task on the shared loop, a call on a pool thread, or any other thread."""

    own_permit: Permit | None = None  # A block's, until the code leaves the block.
    has_steps = False  # A step has begun inside it.
    name = stored_as = ""  # A step's.
    providers: frozenset[str] = frozenset()  # Those that were called inside a step.
    storing = False  # A step that has its value.
    lacks_answer = False  # A call inside it waits for a provider's batch.
    given_up = False  # A step whose caller was cancelled, and that goes on alone.

    def __init__(self, kind: Kind, permits: set[Permit]) -> None:
        self.kind = kind
        self.permits = permits
        self.loop = asyncio._get_running_loop()
        thread = threading.current_thread()
        task = asyncio.current_task() if isinstance(thread, EventLoopThread) else None
        self.runner = task or getattr(_this_thread, "call", None) or thread

    def enter(self) -> None:
        _enclosing.set((*_enclosing.get(), self))

    def leave(self) -> None:
        _enclosing.set(tuple(call for call in _enclosing.get() if call is not self))


class Scope:
    """One run's calls and its timeout. Any thread may use it."""

    closed = False  # The handler has ended, so no step or wait begins.
    ended = False  # The item has its outcome.
    _raised = False
    _lost_patience = False
    _stood = False
    _finished: Future[None] | None = None

    def __init__(self, seconds: float, shared: SharedState, entry: int, limits: LimitClient) -> None:
        self.timeout = Timeout(seconds, shared, entry, self._stop_waiting)
        self._lock = self.timeout.lock
        self._limits = limits
        self._calls: set[Call] = set()
        self._steps: set[Call] = set()
        self._waiters: set[Call] = set()
        self._users: dict[Permit, int] = {}  # How many calls use each permit,
        self._idle: dict[Permit, int] = {}  # and how many of those are waiters.

    def enclosing(self) -> list[Call]:
        """This run's unfinished calls that the current code is inside."""
        return [call for call in (*_enclosing.get(), getattr(_this_thread, "call", None)) if call in self._calls]

    def begin(self, kind: Kind) -> Call:
        with self._lock:
            if self.closed and kind != "thread":
                raise Interrupted
            enclosing = self.enclosing()
            call = Call(kind, {permit for outer in enclosing for permit in outer.permits})
            self._calls.add(call)
            _count(self._users, call.permits, 1)
            if kind == "step":
                self._steps.add(call)
                for outer in enclosing:
                    outer.has_steps = True
            return call

    def wait_for_storing(self, stored: Future[Any]) -> None:
        call = self.begin("step")
        call.storing = True
        stored.add_done_callback(lambda _: self.end(call))

    def begin_waiting(self, request: Callable[[], Permit]) -> tuple[Call, Permit]:
        with self._lock:
            call = self.begin("block")
            call.own_permit = permit = request()
            call.permits.add(permit)
            self._users[permit] = 1
            self._waiters.add(call)
            _count(self._idle, call.permits, 1)
            self._set_clock()
            return call, permit

    def end_waiting(self, call: Call) -> bool:
        """Returns false if the wait had been called off."""
        with self._lock:
            if call not in self._waiters:
                return False
            self._waiters.remove(call)
            _count(self._idle, call.permits, -1)
            self._set_clock()
            return True

    def is_waiting(self, runner: object) -> bool:
        """Whether that task or thread waits for a limit."""
        with self._lock:
            return any(call.runner is runner for call in self._waiters)

    def give_up(self, call: Call, permits: Iterable[Permit]) -> None:
        with self._lock:
            given = call.permits.intersection(permits)
            call.permits -= given
            for unused in _count(self._users, given, -1):
                self._limits.release(unused)
            self._set_clock()

    def end(self, call: Call) -> None:
        with self._lock:
            self.end_waiting(call)
            self._calls.discard(call)
            self._steps.discard(call)
            call.own_permit = None
            self.give_up(call, call.permits)
            self._finish_if_ready()
            if self.ended:
                for made_there in (
                    [each for each in self._calls if each.runner is call] if call.kind == "thread" else ()
                ):
                    self.end(made_there)
                if not self._calls:
                    self.timeout.stop()

    def close(self, error: BaseException | None) -> Future[None] | None:
        """The handler has ended. Returns what to wait for before `abandon`, if anything.

        A step that has its value is always stored. If the handler raised, the steps that are under way may finish too,
        until the deadline, so that the next run does not pay for them again. That leaves out those which a timeout of
        the handler's own has cancelled, since they may hang.
        """
        with self._lock:
            self.timeout.disarm()
            self.closed, self._raised = True, error is not None
            if not self._calls:
                return None
            self._lost_patience = _follows_own_timeout(error)
            finished: Future[None] = Future()
            self._finished = finished
            self._stop_waiting()
            return finished

    def abandon(self) -> None:
        """Cancel the calls that are coroutines. The item waits neither for them nor for a thread."""
        with self._lock:
            self.ended = True
            if not self._calls:
                return self.timeout.stop()
            self.timeout.leave_behind()
            for call in [each for each in self._calls if each.kind != "thread"]:
                if not self._stop_runner(call):
                    self.end(call)  # Nothing runs in it, as in a generator that was left unfinished.

    def _stop_runner(self, call: Call) -> bool:
        """Returns whether the call's runner is still at work."""
        runner = call.runner
        if isinstance(runner, Call):
            return runner in self._calls
        if isinstance(runner, threading.Thread):
            return runner.is_alive() and runner is not threading.current_thread()
        runner.get_loop().call_soon_threadsafe(self._cancel, call, runner)
        return True

    def _cancel(self, call: Call, task: "asyncio.Task[Any]") -> None:
        task.add_done_callback(lambda _: self.end(call))
        if call in self._calls and not task.cancelling():
            task.cancel()

    def _stop_waiting(self) -> None:
        for call in list(self._waiters):
            self.end_waiting(call)
            if call.own_permit:
                self._limits.call_off(call.own_permit)
        self._finish_if_ready()

    def _finish_if_ready(self) -> None:
        patient = self._raised and not self.timeout.expired
        if self._finished and not any(step.storing or (patient and self._can_finish(step)) for step in self._steps):
            finished, self._finished = self._finished, None
            finished.set_result(None)

    def _can_finish(self, step: Call) -> bool:
        """A handler's own event loop may have stopped, and then only a thread can finish one of its steps."""
        if step.given_up and self._lost_patience:
            return False
        return not step.loop or step.loop.is_running() or any(call.kind == "thread" for call in self._calls)

    def _set_clock(self) -> None:
        """It stands still while calls wait for a limit, and no permit is in use but those that they wait inside."""
        stands = 0 < len(self._idle) == len(self._users)
        if stands != self._stood:
            self._stood = stands
            self.timeout.pause(1 if stands else -1)


class ScopedThreads(ThreadPoolExecutor):
    """Makes each function a call of the run that submits it. Cancelling a coroutine does not end its `to_thread`."""

    def __init__(self, name: str = "fanout-call", most: int = 256) -> None:
        # asyncio's own pool has as few as five threads, for all of a process's items.
        super().__init__(most, thread_name_prefix=name)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        scope = current_scope.get()
        call = scope and scope.begin("thread")

        def make() -> T:
            _this_thread.call = call
            try:
                return fn(*args, **kwargs)
            except StopIteration as error:  # An asyncio future cannot hold one, and would never be done.
                raise RuntimeError("a function on a thread raised StopIteration") from error
            finally:
                _this_thread.call = None

        future = super().submit(make)
        if scope and call:
            future.add_done_callback(lambda _: scope.end(call))
        return future


def _follows_own_timeout(error: BaseException | None) -> bool:
    """Whether `asyncio.timeout` or `wait_for` raised this error, or the one that was being handled then."""
    return any(
        isinstance(each, TimeoutError) and isinstance(each.__context__, asyncio.CancelledError)
        for each in (error, error and error.__context__)
    )


def _count(counts: dict[Permit, int], permits: Iterable[Permit], change: int) -> list[Permit]:
    """Returns the permits whose count has reached 0, which are left out from then on."""
    zero = []
    for permit in permits:
        counts[permit] = counts.get(permit, 0) + change
        if not counts[permit]:
            del counts[permit]
            zero.append(permit)
    return zero
