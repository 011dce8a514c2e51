"""Running one task in the calling program, with no server and no other process."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from itertools import islice
from typing import TYPE_CHECKING

from fanout_core.api.backend import Backend
from fanout_core.api.script import termination
from fanout_core.model import money
from fanout_core.model.errors import Conflict, DatabaseUnavailable, UnknownJob
from fanout_core.model.parsing import check_integer
from fanout_core.model.states import ItemState, TaskState
from fanout_core.model.values import TaskStatus
from fanout_core.runtime.broker import declaring
from fanout_core.runtime.broker.task_worker import TaskWorker
from fanout_core.runtime.claim import current_claim
from fanout_core.store.operation import task_workers
from fanout_core.telemetry import logs

if TYPE_CHECKING:
    from fanout_core.api.task import Task

_THREADS = 8  # For a queue that has no cap, or whose items need none of them.
_MOST_THREADS_UNASKED = 200
_TICK = 0.05
_FAILURES_SHOWN = 3


class Runner:
    """One call of `run`. The work has a thread of its own, so that an interrupt lands in none of it."""

    def __init__(self, backend: Backend, threads: int | None, progress: bool) -> None:
        if current_claim.get() is not None:
            raise Conflict("a handler cannot call run, since its process has a worker already; use submit")
        self._backend = backend
        self._threads = None if threads is None else check_integer(threads, "threads", 1, 1024)
        self._progress = progress
        self._interrupts = 0
        self._left_behind = False  # Some handlers were still running when their items were handed back.

    def run(self, find_task: Callable[[], "Task"]) -> "Task":
        """An interrupt is raised again once the task has stopped, so that a script does not go on without results."""
        with logs.stdlib_meanwhile():
            task = find_task()
        with termination.put_off(self.interrupt):
            ended = self.start(task)
            while not ended.done():
                try:
                    while not ended.done():
                        time.sleep(_TICK)
                except BaseException as error:  # A handler for SIGTERM may raise SystemExit.
                    interruption = error
                    self.interrupt()
        ended.result()
        if self._interrupts:
            raise interruption
        return task

    def start(self, task: "Task") -> Future[None]:
        """Begin the work, and return its end."""
        ended: Future[None] = Future()

        def work() -> None:
            try:
                with self._turn(), logs.stdlib_meanwhile():
                    self._work_on(task)
                if self._left_behind:
                    logs.default_to_stdlib()  # They may yet log.
            except BaseException as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        # A notebook finds the cell that an output belongs to in the context.
        threading.Thread(target=copy_context().run, args=(work,), name="fanout-run", daemon=True).start()
        return ended

    def interrupt(self) -> None:
        """The first call pauses the task and lets running items finish. The second hands them back."""
        self._interrupts += 1

    @contextmanager
    def _turn(self) -> Iterator[None]:
        while not (held := self._backend.running.acquire(timeout=_TICK)) and not self._interrupts:
            pass
        try:
            yield
        finally:
            if held:
                self._backend.running.release()

    def _work_on(self, task: "Task") -> None:
        backend, number, status = self._backend, int(task.id), task.status()
        if status.job not in backend.catalog.jobs:
            raise UnknownJob(f"task {task.id} belongs to the job {status.job!r}, which this app does not declare")
        if self._interrupts:
            task_workers.interrupt(backend.db, number)
        else:
            task_workers.carry_on(backend.db, number)
        if not (self._interrupts or status.done or task_workers.is_at_rest(backend.db, number)):
            with self._worker(status):
                self._follow(task)
                if self._interrupts:
                    self._wind_down(number)
        with suppress(DatabaseUnavailable):  # An outage is a likely reason for an interrupt.
            status = task.status()
            if self._progress and not self._interrupts:
                _report(task, status)
        if self._interrupts and not status.done:
            _say(f'Task {task.id} was interrupted. To carry on: app.task("{task.id}").run()')

    @contextmanager
    def _worker(self, status: TaskStatus) -> Iterator[None]:
        backend, broker = self._backend, self._backend.broker
        if broker.session is not None:  # The app has a worker in this process, as under the pytest fixture.
            task_workers.give_to_workers(backend.db, int(status.id))
            yield
            return
        meet_other_workers(backend, status)
        broker.declare_queue(status.queue)
        queue = broker.catalog.cap(status.queue)
        usual = _THREADS if queue.per_process else backend.settings.caps.get(status.queue, queue.concurrency)
        worker = TaskWorker(broker, int(status.id), self._threads or min(usual or _THREADS, _MOST_THREADS_UNASKED))
        worker.start()  # type: ignore[no-untyped-call]
        session = broker.session
        assert session is not None
        try:
            yield
        finally:
            unfinished = [each for each in list(session.dispatcher.active_claims.held.values()) if not each.ended_at]
            if unfinished:
                self._left_behind, session.flush_seconds = True, 0.3
            worker.stop(0 if self._left_behind else 1000)
            for claim in unfinished:
                claim.cancelled = True
            session.extra_runs.cancel()

    def _follow(self, task: "Task") -> None:
        def over(status: TaskStatus) -> bool:
            with suppress(DatabaseUnavailable):
                paused = status.state is TaskState.PAUSED
                return bool(self._interrupts) or (paused and task_workers.is_at_rest(self._backend.db, int(task.id)))
            return False

        if self._progress:
            from fanout_core.api.script.progress import follow

            follow(task, over)
            return
        while not self._interrupts:
            with suppress(TimeoutError):
                task.wait(0.2, stop_on_pause=True)
                return

    def _wind_down(self, number: int) -> None:
        session, grace = self._backend.broker.session, self._backend.settings.grace
        if own := session if session and isinstance(session.worker, TaskWorker) else None:
            own.drain()
        with suppress(DatabaseUnavailable):
            task_workers.interrupt(self._backend.db, number)
        _say(f"Stopping. Running items get {grace:g} s to finish; interrupt again to hand them back now.")
        give_up_at = time.monotonic() + grace
        while own and own.dispatcher.active_claims.held and self._interrupts < 2 and time.monotonic() < give_up_at:
            time.sleep(_TICK)


def meet_other_workers(backend: Backend, status: TaskStatus) -> None:
    """Say if other workers will take some of a task's items, or a deployment's bounds outrank this app's."""
    if backend.is_embedded:
        task_workers.forget_deployments(backend.db)  # Its workers were this user's, with earlier code.
    if hosts := task_workers.hosts_serving(backend.db, int(status.id)):
        _say(
            f"warning: other workers serve the job {status.job} ({len(hosts)}, such as on {hosts[0]}), "
            f"and will run some items of task {status.id} with their own code"
        )
    own = declaring.in_force(backend.catalog, backend.settings, [status.queue])
    for (kind, name), theirs in task_workers.deployed_bounds(backend.db).items():
        if (mine := own.get((kind, name))) and (mine.concurrency, mine.rate, mine.period) != theirs:
            _say(
                f"warning: the {kind} {name} keeps the bounds that other workers declared ({_bounds(*theirs)}), "
                f"and not this app's; `fanout {kind}s set` changes them"
            )


def _bounds(concurrency: float, rate: float, period: float) -> str:
    at_once = f"{concurrency:,.0f} at once" if concurrency < math.inf else "any number at once"
    return at_once + (f", {rate:,.10g} in {period:g} s" if rate < math.inf else "")


def _report(task: "Task", status: TaskStatus) -> None:
    from fanout_core.api.script.console import counts

    reason = f": {status.error}" if status.error else ""
    if status.state is TaskState.PAUSED:
        resume = "resume(budget=...)" if status.paused_by == "budget" else "resume"
        _say(f"Task {task.id} is paused{reason} ({counts(status)}). To carry on, call its {resume} and then its run.")
    else:
        _say(f"Task {task.id} {status.state}{reason} ({counts(status)})")
    if status.spent:
        projected = {} if status.closed_at else status.projected
        _say(f"  {money.summary(status.spent, projected, status.projected_with_economy)}")
    for item in islice(task.items(ItemState.FAILED), _FAILURES_SHOWN):
        _say(f"  failed: {item.key}: {item.error:.300}")
    if status.finish_error:
        _say(f"  at its end: {status.finish_error:.300}")


def _say(line: str) -> None:
    from fanout_core.api.script.console import say  # Rich is slow to import, and most processes draw nothing.

    say(line)
