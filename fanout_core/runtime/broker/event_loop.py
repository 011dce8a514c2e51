"""The event loop that all of a process's async handlers share."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from typing import TypeVar, cast

from dramatiq import Broker, Worker, middleware
from dramatiq.asyncio import EventLoopThread, get_event_loop_thread, set_event_loop_thread

from fanout_core.runtime.broker.task_worker import TaskWorker

T = TypeVar("T")

_START_SECONDS = 30.0


class SharedLoop(middleware.AsyncIO):
    """Dramatiq's AsyncIO middleware, with a loop that no handler can stop by raising."""

    executor: Callable[[], ThreadPoolExecutor] = ThreadPoolExecutor  # What `asyncio.to_thread` runs on.
    loop: asyncio.AbstractEventLoop
    _thread: EventLoopThread

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        if isinstance(worker, TaskWorker):
            self.loop = _lasting_loop(os.getpid(), self.executor).loop
        else:
            self._thread = start_loop(self.executor())
            self.loop = self._thread.loop
            set_event_loop_thread(self._thread)

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        if not isinstance(worker, TaskWorker):
            self._thread.stop()
            self._thread.join()
            if get_event_loop_thread() is self._thread:
                set_event_loop_thread(None)


@cache
def _lasting_loop(_pid: int, executor: Callable[[], ThreadPoolExecutor]) -> EventLoopThread:
    """A script's async clients outlive each of its runs, and their connections belong to the loop that made them."""
    return start_loop(executor())


def start_loop(executor: ThreadPoolExecutor) -> EventLoopThread:
    thread = _LoopThread(logging.getLogger("dramatiq.middleware.asyncio"))
    thread.daemon = True
    thread.loop.set_default_executor(executor)
    thread.start(timeout=_START_SECONDS)
    return thread


class _LoopThread(EventLoopThread):
    def run_coroutine(self, coro: Awaitable[T]) -> T:
        """Dramatiq 1 takes an actor's TimeoutError for the end of one of its own waits, and waits again for ever."""

        async def ending() -> tuple[T | None, TimeoutError | None]:
            try:
                return await coro, None
            except TimeoutError as error:
                return None, error

        value, error = super().run_coroutine(ending())
        if error is not None:
            raise error
        return cast(T, value)

    def run(self) -> None:
        with closing(self.loop):
            while True:
                # asyncio lets these out of the loop, after giving them to the task that raised them.
                with suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()
                    return
