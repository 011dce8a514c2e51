"""Calling one handler with no database. Values pass through JSON and its limits, as they do in a worker."""

import asyncio
import inspect
import json
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from fanout_core.api import Context, Job
from fanout_core.model import money, typed
from fanout_core.model.calls import Call
from fanout_core.model.encoding import DATA_LIMIT, check_key, encode, encode_result
from fanout_core.model.errors import Misuse, Parked
from fanout_core.model.values import Item
from fanout_core.runtime.actors.batch import one_each
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.run.run import Run
from fanout_core.store.claims import ON_FINISH, ClaimedTask
from fanout_core.testing.session import LimitUse, LocalContext, LocalSession, LogLine
from fanout_core.testing.steps import LocalSteps
from fanout_core.testing.subtasks import LocalTask, LocalTasks

__all__ = ["ItemRun", "LimitUse", "LogLine", "call_handler"]

_MOST_RUNS = 1000


class ItemRun:
    """One item of a job, to be called as often as a test likes. Limits are checked and recorded, and never wait.

    `item` is an Item or its data, and `steps` holds the steps that an earlier run stored, by name. A step that the test
    puts there answers for every key. Give several runs one dict as `cache` to have them share cached steps.
    `logs` and `limits` are those of the latest call, and `spent` adds up all. Nothing is retried or timed out.

    With `answers`, providers send nothing. It is a list, which is used up in order, a function of the request's body,
    or one answer for all. A string is the model's text, another value its JSON, and an `httpx2.Response` is itself.

    A sleep takes no time, and a subtask runs at once. After either, the handler starts again from the top.
    `sleeps` has the seconds of each sleep, and `subtasks` each subtask. For a job with `batch`, `item` is a list.
    """

    def __init__(
        self,
        job: Job[Any],
        item: Any = None,
        *,
        params: Mapping[str, Any] | BaseModel | None = None,
        steps: Mapping[str, Any] | None = None,
        attempt: int = 1,
        cancelled: bool = False,
        remote: bool = False,
        cache: dict[Any, Any] | None = None,
        answers: object = None,
    ) -> None:
        if not isinstance(job, Job):
            raise TypeError(f"give the function that @app.job decorates, not {job!r:.80}")
        if job.definition.batch and not (isinstance(item, list) and 0 < len(item) <= job.definition.batch):
            raise TypeError(f"give a list of 1 to {job.definition.batch} items, since {job.name!r} has `batch`")
        self.job = job
        self.steps = dict(steps or {})
        self.cache = {} if cache is None else cache
        self.spent: money.Amounts = {}
        self.attempt = attempt
        self.cancelled = cancelled
        self.idempotency_key = str(uuid.uuid4())
        self.result: Any = None
        self.logs: list[LogLine] = []
        self.limits: list[LimitUse] = []
        self.sleeps: list[float] = []
        self.subtasks: list[LocalTask] = []
        self._items = [_encoded(each, place) for place, each in enumerate(item if job.definition.batch else [item])]
        self._now = datetime.now(UTC)
        self._depth = 0
        self._finish: Callable[[Context], Any] | None = (
            None  # Called in the handler's place, for a subtask's on_finish.
        )
        catalog = job.definition.catalog
        model, schema = catalog.params_models.get(job.name), catalog.jobs[job.name].params_schema
        self._params = typed.encode_params(params, model, schema, remote=remote)
        self._steps = LocalSteps(self)
        self._remote = remote
        self._stand_in = None
        if answers is not None:
            from fanout_core.testing.answers import stand_in

            self._stand_in = stand_in(answers)

    @property
    def calls(self) -> list[Call]:
        """What its providers were asked, and what they answered, in order."""
        return self._steps.calls()

    def call(self) -> Any:
        """Call the handler, sync or async, and return its result. What it raises is raised here."""
        for run in self._runs():
            copy_context().run(self._call, run)
        return self.result

    async def acall(self) -> Any:
        """`call` for async tests, on their own event loop. A sync handler runs on a thread."""
        for run in self._runs():
            await asyncio.create_task(self._acall(run))  # A task has a context of its own.
        return self.result

    async def _acall(self, run: Run) -> None:
        run.begin()
        try:
            with _ending(run):
                value = await asyncio.to_thread(self._handle, run)
                self._keep(run, await value if inspect.iscoroutine(value) else value)
        finally:
            if run.steps_ended:
                await asyncio.wrap_future(run.steps_ended)
            run.scope.abandon()

    def _call(self, run: Run) -> None:
        run.begin()
        try:
            with _ending(run):
                self._keep(run, run.call(self._handle, run))
        finally:
            if run.steps_ended:
                run.steps_ended.result()
            run.scope.abandon()

    def _runs(self) -> Iterator[Run]:
        """A run, and another after each that has slept or made a subtask."""
        self.result, self.logs, self.limits = None, [], []
        catalog = replace(self.job.definition.catalog, stand_in=self._stand_in)
        job = replace(self.job.definition, tasks=LocalTasks(self), catalog=catalog, patient=False)
        task = ClaimedTask(1, self._params, self._remote, self.idempotency_key, True, 1, 0, depth=self._depth)
        actor, first = f"{job.name}.child", ON_FINISH if self._finish else 0
        for _ in range(_MOST_RUNS):
            claim, *claim.followers = (
                Claim(["", place, job.queue, actor, 1, first + place, self.attempt, 0, 0, key, *[None] * 4], task)
                for place, (key, _) in enumerate(self._items)
            )
            claim.earlier_steps = self._steps.names()
            yield (run := Run(job, replace(job.policy, timeout=math.inf), LocalSession(self), claim, task))
            if run.notes.parked is None:
                return
            subtask, seconds = run.notes.parked
            if subtask is None:
                self.sleeps.append(seconds)
                self._now += timedelta(seconds=seconds)
        raise AssertionError(f"the handler of {job.name!r} has started again {_MOST_RUNS:,} times, and has not ended")

    def _handle(self, run: Run) -> Any:
        items, ctx = [Item(key, json.loads(data)) for key, data in self._items], LocalContext(run, self)
        return self._finish(ctx) if self._finish else self.job(items if self.job.definition.batch else items[0], ctx)

    def _keep(self, run: Run, value: object) -> None:
        if self.job.definition.batch and not self._finish:
            self.result = [_result_or_error(each) for each in one_each(value, len(self._items))]
        elif run.notes.parked is None:
            self.result = json.loads(encode_result(value, "the result"))


def _encoded(item: object, place: int) -> tuple[str, str]:
    item = item if isinstance(item, Item) else Item(data=item)
    return str(place) if item.key is None else check_key(item.key), encode(item.data, DATA_LIMIT, "the item's data")


def _result_or_error(value: object) -> Any:
    try:
        return value if isinstance(value, BaseException) else json.loads(encode_result(value, "the result"))
    except Misuse as error:
        return error


@contextmanager
def _ending(run: Run) -> Iterator[None]:
    """End the run as a worker does, and raise its error, unless it only sleeps or waits for a subtask."""
    try:
        yield
    except BaseException as raised:
        error = run.close(raised)
    else:
        error = run.close(None)
    if isinstance(error, BaseExceptionGroup) and error.split(Parked)[1] is None:
        return
    if error is not None and not isinstance(error, Parked):
        raise error


def call_handler(job: Job[Any], item: Any = None, **options: Any) -> ItemRun:
    """Call a job's handler once, and return the ItemRun with its `result`. The options are ItemRun's."""
    run = ItemRun(job, item, **options)
    run.call()
    return run
