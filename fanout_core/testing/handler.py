"""Calling one handler with no database. A worker's own actors run it, so it has the same ends as there."""

import asyncio
import inspect
import json
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import copy_context
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import reduce
from typing import Any

from pydantic import BaseModel

from fanout_core.api import Job
from fanout_core.model import money, typed
from fanout_core.model.calls import Call
from fanout_core.model.states import Outcome
from fanout_core.runtime.actors import batch, child
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.run.definition import Definition
from fanout_core.runtime.run.run import Run
from fanout_core.store.run.claims import ClaimedTask
from fanout_core.store.task.spooling import encoded
from fanout_core.testing.session import LimitUse, LocalContext, LocalSession, LogLine
from fanout_core.testing.steps import LocalSteps
from fanout_core.testing.subtasks import LocalTask, LocalTasks

__all__ = ["ItemRun", "LimitUse", "LogLine", "call_handler"]

_MOST_RUNS = 1000


class LocalRun(Run):
    error: BaseException | None = None  # That of the whole call, and not of one item in a batch.

    def close(self, error: BaseException | None) -> BaseException | None:
        self.error = super().close(error)
        return self.error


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
        self.attempt = attempt
        self.cancelled = cancelled
        self.idempotency_key = str(uuid.uuid4())
        self.result: Any = None
        self.logs: list[LogLine] = []
        self.limits: list[LimitUse] = []
        self.sleeps: list[float] = []
        self.subtasks: list[LocalTask] = []
        self._items = list(encoded(item if job.definition.batch else [item]))
        self._now = datetime.now(UTC)
        catalog = job.definition.catalog
        model, schema = catalog.params_models.get(job.name), catalog.jobs[job.name].params_schema
        self._task = ClaimedTask(1, typed.encode_params(params, model, schema, remote=remote), remote, "", True, 1, 0)
        self._tasks: dict[int, LocalTask] = {}  # By id. Its parts share it.
        self._policy = replace(job.definition.policy, timeout=math.inf)
        self._actor = batch if job.definition.batch else child
        self._runs: list[LocalRun] = []
        self._steps = LocalSteps(self)
        self._stand_in = None
        if answers is not None:
            from fanout_core.testing.answers import stand_in

            self._stand_in = stand_in(answers)

    @property
    def spent(self) -> money.Amounts:
        """What all its calls and their subtasks have spent."""
        return reduce(money.add, self._shares(), {})

    @property
    def calls(self) -> list[Call]:
        """What its providers were asked, and what they answered, in order."""
        return self._steps.calls()

    def call(self) -> Any:
        """Call the handler, sync or async, and return its result. What it raises is raised here."""
        return self._keep(self._execute(self._actor.process))

    async def acall(self) -> Any:
        """`call` for async tests, on their own event loop. A sync handler runs on a thread."""
        if not inspect.iscoroutinefunction(self.job.definition.handler):
            return await asyncio.to_thread(self.call)
        for run in self._until_it_ends():
            await asyncio.create_task(run.execute_async(self._actor.process_async))  # It has a context of its own.
        return self._keep(run)

    def _execute(self, body: Callable[[Run], str | None], position: int = 0, deferrals: int = 0) -> LocalRun:
        """Run an actor's body. The outcomes are on the claims of the run that it returns."""
        for run in self._until_it_ends(position, deferrals):
            copy_context().run(run.execute, body)
        return run

    def _until_it_ends(self, position: int = 0, deferrals: int = 0) -> Iterator[LocalRun]:
        """A run, and another after each that has slept or made a subtask."""
        self.result, self.logs, self.limits = None, [], []
        job, task = self._definition(), self._task._replace(salt=self.idempotency_key)
        for _ in range(_MOST_RUNS):
            claim, *claim.followers = (
                Claim(
                    ["", place, job.queue, f"{job.name}.child", task.id, position + place, self.attempt, deferrals, 0,
                     key, json.loads(data), None, None, None], task)
                for place, (key, data) in enumerate(self._items)
            )  # fmt: skip
            claim.earlier_steps = self._steps.names()
            self._runs.append(run := LocalRun(job, self._policy, LocalSession(self), claim, task))
            yield run
            assert claim.settlement is not None
            if claim.settlement.outcome is not Outcome.PARKED:
                return
            if claim.settlement.payload is None:
                self.sleeps.append(seconds := claim.settlement.delay or 0)
                self._now += timedelta(seconds=seconds)
        raise AssertionError(f"the handler of {job.name!r} has started again {_MOST_RUNS:,} times, and has not ended")

    def _definition(self) -> Definition:
        job = self.job.definition
        return replace(
            job,
            context=lambda run: LocalContext(run, self),
            tasks=LocalTasks(self),
            catalog=replace(job.catalog, stand_in=self._stand_in),
            patient=False,
        )

    def _keep(self, run: LocalRun) -> Any:
        """Raise the error of the whole call, or keep its result. A batch's items may each have an error."""
        if run.error is not None:
            raise run.error
        results = [
            claim.error or json.loads(claim.settlement.payload or "null")
            for claim in run.claim.batch
            if claim.settlement
        ]
        self.result = results if self.job.definition.batch else results[0]
        return self.result

    def _shares(self) -> list[money.Amounts]:
        """What each item has spent. A batch has no subtasks."""
        below = [task.status().spent for task in self.subtasks]
        return [
            reduce(money.add, [*(run.claim.batch[place].spent or {} for run in self._runs), *below], {})
            for place in range(len(self._items))
        ]

    def _part(self, job: Job[Any], task: ClaimedTask, items: list[tuple[str | None, str]]) -> "ItemRun":
        """Some items of a subtask, whose params and items have been checked. Their first error is final."""
        part = ItemRun(job, [None], params=json.loads(task.params), remote=task.remote, cache=self.cache)
        part._items, part._task, part._policy = items, task, replace(part._policy, retries=0)
        part._tasks, part._stand_in = self._tasks, self._stand_in
        return part


def call_handler(job: Job[Any], item: Any = None, **options: Any) -> ItemRun:
    """Call a job's handler once, and return the ItemRun with its `result`. The options are ItemRun's."""
    run = ItemRun(job, item, **options)
    run.call()
    return run
