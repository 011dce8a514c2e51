"""Running claims beside the Worker's own threads: async handlers on the event loop, and the rest on extra threads."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from queue import Empty

import structlog
from dramatiq import Worker
from dramatiq.middleware import SkipMessage

from fanout_core.runtime.broker.consumer import WorkQueue
from fanout_core.runtime.broker.dispatcher import Dispatcher
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.mailbox import Mailbox
from fanout_core.runtime.policy import COROUTINE_OPTION

_IDLE_SECONDS = 60.0  # Then an extra thread ends.
# In one turn of the loop. Handlers often begin by parsing, and replies and grants would wait behind hundreds of those.
_STARTS_AT_ONCE = 16

log = structlog.get_logger(__name__)


class ExtraRuns:
    """It stands among the Worker's threads, so that the Worker pauses, stops and waits for it as for one of them."""

    name = "extra-runs"
    running = True

    def __init__(
        self, worker: Worker, dispatcher: Dispatcher, queue: WorkQueue, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.paused_event = threading.Event()
        self._worker = worker
        self._dispatcher = dispatcher
        self._queue = queue
        self._loop = loop
        self._unfinished: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._for_loop: Mailbox[tuple[Claim, Callable[[], Awaitable[None]]]] = Mailbox()
        self._loop_is_told = False
        self._for_threads: Mailbox[Claim | None] = Mailbox()
        self._threads = self._busy_threads = 0
        self._lock = threading.Lock()

    def put(self, claim: Claim) -> None:
        self._unfinished.add(claim.token)
        if claim.task and (body := self._worker.broker.get_actor(claim.actor_name).options.get(COROUTINE_OPTION)):
            self._for_loop.put((claim, body))
            if not self._loop_is_told:
                self._loop_is_told = True
                self._loop.call_soon_threadsafe(self._create_tasks)
            return
        with self._lock:
            self._busy_threads += 1
            self._for_threads.put(claim)
            if self._busy_threads > self._threads:
                threading.Thread(target=self._work, name="extra-thread", daemon=True).start()
                self._threads += 1

    def pause(self) -> None:
        self._dispatcher.paused = True
        self.paused_event.clear()

        def tell_when_idle() -> None:
            self.join(None)
            self.paused_event.set()

        threading.Thread(target=tell_when_idle, daemon=True).start()

    def resume(self) -> None:
        self._dispatcher.paused = False
        self._dispatcher.wake()

    def stop(self) -> None:
        self.running = False
        for _ in range(self._threads):
            self._for_threads.put(None)

    def join(self, timeout: float | None) -> None:
        began = time.monotonic()
        while self._unfinished and (timeout is None or time.monotonic() - began < timeout):
            time.sleep(0.01)

    def cancel(self) -> None:
        """Cancel the async handlers that still run, for a Worker whose loop goes on after it."""

        def cancel_all() -> None:
            for task in self._tasks:
                task.cancel()

        self._loop.call_soon_threadsafe(cancel_all)

    def is_alive(self) -> bool:
        return self.running

    def _work(self) -> None:
        broker, worked_at = self._worker.broker, time.monotonic()
        broker.emit_after("worker_thread_boot", threading.current_thread())
        while True:
            with suppress(Empty):
                if claim := self._for_threads.get(timeout=_IDLE_SECONDS):
                    self._process(claim)
                    worked_at = time.monotonic()
            with self._lock:
                if self._threads > self._busy_threads and (
                    not self.running or time.monotonic() - worked_at > _IDLE_SECONDS
                ):
                    self._threads -= 1
                    break
        broker.emit_before("worker_thread_shutdown", threading.current_thread())

    def _process(self, claim: Claim) -> None:
        try:
            if self._queue.begin(claim):
                self._worker.workers[0].process_message(claim)
        finally:
            self._unfinished.discard(claim.token)
            with self._lock:
                self._busy_threads -= 1

    def _create_tasks(self) -> None:
        self._loop_is_told = False
        for _ in range(_STARTS_AT_ONCE):
            if not self._for_loop:
                return
            task = self._loop.create_task(self._process_async(*self._for_loop.get()), context=Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._loop_is_told = True
        self._loop.call_soon(self._create_tasks)

    async def _process_async(self, claim: Claim, body: Callable[[], Awaitable[None]]) -> None:
        """What one of the Worker's threads does with a message, and in the same order."""
        broker = self._worker.broker
        if not self._queue.begin(claim):
            return self._unfinished.discard(claim.token)
        try:
            broker.emit_before("process_message", claim)
            if not claim.failed:
                await body()
            broker.emit_after("process_message", claim, result=None)
        except SkipMessage:
            broker.emit_after("skip_message", claim)
        except BaseException as error:
            log.exception("message_failed")
            claim.error = error
            broker.emit_after("process_message", claim, exception=error)
        finally:
            self._worker.consumers[claim.queue_name].post_process_message(claim)
            claim.clear_exception()
            self._unfinished.discard(claim.token)
