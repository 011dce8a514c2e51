"""The client's names for asyncio. Each is the blocking method itself, run by api/offloading.py.

A new method of Task, Job or Fanout needs one line here.
"""

import asyncio
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Concatenate, ParamSpec, TypeVar

from fanout_core.api import offloading
from fanout_core.api.app import Fanout
from fanout_core.api.job import Job
from fanout_core.api.script import termination
from fanout_core.api.script.running import Runner
from fanout_core.api.task import Task, numbers_of
from fanout_core.api.watching.following import Follower
from fanout_core.api.watching.polling import POLL, endings
from fanout_core.model.calls import Call
from fanout_core.model.frames import Items
from fanout_core.model.states import ItemState
from fanout_core.model.values import Event, ItemRecord, TaskStatus
from fanout_core.telemetry import logs

P = ParamSpec("P")
T = TypeVar("T")


def _awaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return await offloading.call(method, self.sync, *arguments, **options)

    return call


def _awaited_task(
    method: Callable[Concatenate[Any, P], Task],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, "AsyncTask"]]:
    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> "AsyncTask":
        return AsyncTask(await offloading.call(method, self.sync, *arguments, **options))

    return call


def _streamed_tasks(
    method: Callable[Concatenate[Any, P], Iterator[Task]],
) -> Callable[Concatenate[Any, P], AsyncGenerator["AsyncTask", None]]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> AsyncGenerator["AsyncTask", None]:
        return offloading.stream(self.sync.backend, map(AsyncTask, method(self.sync, *arguments, **options)))

    return call


class AsyncTask:
    """A Task for asyncio. `sync` is the Task itself."""

    def __init__(self, task: Task) -> None:
        self.sync = task
        self._backend, self._number = task._backend, task._number

    status = _awaited(Task.status)
    waiting = _awaited(Task.waiting)
    item = _awaited(Task.item)
    to_pandas = _awaited(Task.to_pandas)
    to_polars = _awaited(Task.to_polars)
    compare = _awaited(Task.compare)
    correct = _awaited(Task.correct)
    uncorrect = _awaited(Task.uncorrect)
    failed_runs = _awaited(Task.failed_runs)
    pause = _awaited(Task.pause)
    resume = _awaited(Task.resume)
    cancel = _awaited(Task.cancel)
    retry_failed = _awaited(Task.retry_failed)
    add = _awaited(Task.add)
    redo = _awaited(Task.redo)
    rerun = _awaited_task(Task.rerun)
    delete = _awaited(Task.delete)

    @property
    def id(self) -> str:
        return self.sync.id

    @property
    def params(self) -> Awaitable[dict[str, Any]]:
        """Await it, since it is read from the database."""
        return offloading.call(lambda: self.sync.params)

    async def wait(self, timeout: float | None = None, stop_on_pause: bool = False) -> TaskStatus:
        """See Task.wait."""
        watch = endings(self._backend, [self._number], timeout, stop_on_pause)
        statuses: list[TaskStatus] = [status async for status in offloading.stream(self._backend, watch)]
        return statuses[0]

    def items(self, state: ItemState | str | None = None, follow: bool = False) -> AsyncGenerator[ItemRecord, None]:
        """See Task.items."""
        return offloading.stream(self._backend, self.sync._watch_items(state, follow))

    def calls(self, key: str | None = None) -> AsyncGenerator[Call, None]:
        """See Task.calls."""

        def found() -> Iterator[Call]:
            yield from self.sync.calls(key)  # Looking the key up blocks too.

        return offloading.stream(self._backend, found())

    def events(self, after: int | None = None) -> AsyncGenerator[Event, None]:
        """See Task.events."""
        return self._stream_events(Follower(after))

    async def run(self, *, threads: int | None = None, progress: bool = True) -> "AsyncTask":
        """See Task.run. Cancelling it is an interrupt."""
        return await self._run(Runner(self._backend, threads, progress))

    async def _run(self, runner: Runner) -> "AsyncTask":
        with termination.put_off(runner.interrupt):
            ended, cancelled = asyncio.wrap_future(runner.start(self.sync)), None
            while not ended.done():
                try:
                    await asyncio.wait([ended])
                except asyncio.CancelledError as error:
                    cancelled = error
                    runner.interrupt()
        ended.result()
        if cancelled:
            raise cancelled
        return self

    async def _stream_events(self, follower: Follower) -> AsyncGenerator[Event, None]:
        await self.status()
        while True:
            async with aclosing(self._backend.feeds.follow(self._number, follower)) as batches:
                async for batch in batches:
                    for event in batch:
                        yield event
            if follower.done:
                return
            await self.status()  # Raises if the task has been deleted. Otherwise its feed has failed.
            await asyncio.sleep(POLL)

    def _repr_html_(self) -> str:
        return self.sync._repr_html_()

    def __repr__(self) -> str:
        return f"AsyncTask({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AsyncTask) and other.sync == self.sync

    def __hash__(self) -> int:
        return hash(self.sync)


class AsyncJob:
    """What `job.aio` is."""

    def __init__(self, job: Job[Any]) -> None:
        self.sync = job

    submit = _awaited_task(Job.submit)

    @property
    def name(self) -> str:
        return self.sync.name

    @property
    def queue(self) -> str:
        return self.sync.queue

    async def run(
        self, items: Items | None = None, *, threads: int | None = None, progress: bool = True, **options: Any
    ) -> AsyncTask:
        """See Job.run. Cancelling it is an interrupt."""
        runner = Runner(self.sync._backend, threads, progress)
        with logs.stdlib_meanwhile():
            task = await offloading.call(self.sync._submit_to_run, items, options)
        return await AsyncTask(task)._run(runner)


class AsyncFanout:
    """What `app.aio` is."""

    def __init__(self, app: Fanout) -> None:
        self.sync = app

    submit = _awaited_task(Fanout.submit)
    task = _awaited_task(Fanout.task)
    tasks = _streamed_tasks(Fanout.tasks)
    schedules = _awaited(Fanout.schedules)
    migrate = _awaited(Fanout.migrate)
    close = _awaited(Fanout.close)

    async def wait(self, tasks: Iterable[AsyncTask | Task], timeout: float | None = None) -> list[TaskStatus]:
        """See Fanout.wait."""
        backend = self.sync.backend
        numbers = numbers_of(backend, (task.sync if isinstance(task, AsyncTask) else task for task in tasks))
        return [status async for status in offloading.stream(backend, endings(backend, numbers, timeout))]
