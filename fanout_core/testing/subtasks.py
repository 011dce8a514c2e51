"""Subtasks in a test with no database. Each runs at once, an item after the other, and nothing is retried."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from fanout_core.api import Job, Task
from fanout_core.api.options import unknown_job
from fanout_core.api.parts import guarded
from fanout_core.api.subtasks import AppTasks
from fanout_core.model import money, typed
from fanout_core.model.encoding import describe
from fanout_core.model.errors import InvalidInput, Misuse, NotFound
from fanout_core.model.states import ItemState, TaskState, parse_state
from fanout_core.model.values import Item, ItemRecord, TaskStatus
from fanout_core.runtime.actors import manager
from fanout_core.runtime.run.run import Run
from fanout_core.store.batches import spooled

if TYPE_CHECKING:
    from fanout_core.testing.handler import ItemRun

_ids = count(2)


class LocalTask:
    """The part of a closed Task that a parent reads."""

    def __init__(self, status: TaskStatus, records: list[ItemRecord], *, checked: bool = True) -> None:
        self.id, self.params = status.id, status.params
        self._status = status
        self._records = records
        self._checked = checked

    def status(self) -> TaskStatus:
        self._checked = True
        return self._status

    def wait(self, timeout: float | None = None) -> TaskStatus:
        return self._status

    def items(self, state: ItemState | str | None = None) -> Iterator[ItemRecord]:
        if state is None and not self._checked:
            return guarded(self._records, self.wait)
        wanted = None if state is None else parse_state(ItemState, state)
        return (record for record in self._records if wanted in (None, record.state))

    def item(self, key: str) -> ItemRecord:
        for record in self._records:
            if record.key == key:
                return record
        raise NotFound(f"task {self.id} has no item {key!r:.80}")


class LocalTasks:
    """What `ctx.map` uses under an ItemRun."""

    def __init__(self, parent: "ItemRun") -> None:
        self._parent = parent

    def get(self, number: int) -> Task:
        return cast(Task, next(task for task in self._parent.subtasks if task.id == str(number)))

    def predates_retry(self, run: Run, subtask: int) -> bool:
        return False

    def ended(self, run: Run, subtask: int) -> Task:
        task = cast(LocalTask, self.get(subtask))
        return cast(Task, LocalTask(task.status(), list(task.items()), checked=False))

    def submit(
        self, run: Run, step: str, job: object, items: Iterable[Any] | None, params: object, earlier: int | None
    ) -> int:
        jobs = cast(AppTasks, self._parent.job.definition.tasks).jobs
        if not isinstance(job, Job) and job not in jobs:
            raise Misuse(f"ctx.map: {unknown_job(str(job), jobs)}")
        job = job if isinstance(job, Job) else jobs[str(job)]
        catalog = job.definition.catalog
        try:
            text = typed.encode_params(params, catalog.params_models[job.name], catalog.jobs[job.name].params_schema)
            lister = Run(job.definition, job.definition.policy, run.session, run.claim, run.task._replace(params=text))
            given = manager.listing(lister) if items is None else items
            given = list(given) if isinstance(given, Iterator) else given
            with spooled(given):
                pass
        except InvalidInput as error:
            raise Misuse(f"ctx.map: {error}") from None
        keyed = [each if isinstance(each, Item) else Item(data=each) for each in given]
        keyed = [Item(str(place) if each.key is None else each.key, each.data) for place, each in enumerate(keyed)]
        task = self._run_all(job, keyed, json.loads(text), run.claim.key)
        self._parent.subtasks.append(task)
        run.session.steps.save(run.claim, step, json.dumps(task.id), None)
        return int(task.id)

    def _run_all(self, job: Job[Any], items: list[Item], params: dict[str, Any], parent_item: str | None) -> LocalTask:
        number, size, began = str(next(_ids)), job.definition.batch or 1, datetime.now(UTC)
        records: list[ItemRecord] = []
        spent: money.Amounts = {}

        def call(run: "ItemRun") -> Any:
            nonlocal spent
            try:
                return run.call()
            except Exception as error:
                return error
            finally:
                spent, self._parent.spent = money.add(spent, run.spent), money.add(self._parent.spent, run.spent)

        def settle(some: list[Item]) -> None:
            run = self._child(job, some if job.definition.batch else some[0], params)
            result = call(run)
            if isinstance(result, Exception) and len(some) > 1 and not isinstance(result, Misuse):
                half = (len(some) + 1) // 2
                settle(some[:half])
                return settle(some[half:])
            results = result if job.definition.batch and isinstance(result, list) else [result] * len(some)
            for (key, data), each, share in zip(run._items, results, money.shares(run.spent, len(some)), strict=True):
                error = describe(each) if isinstance(each, BaseException) else None
                state = ItemState.FAILED if error else ItemState.SUCCEEDED
                records.append(
                    ItemRecord(
                        key, json.loads(data), state, None if error else each, error, 1, len(records), number, share
                    )
                )

        for start in range(0, len(items), size):
            settle(items[start : start + size])
        counts = Counter(record.state for record in records)
        status = TaskStatus(
            number, job.name, job.queue, None, 0, params, TaskState.COMPLETED, len(records),
            counts[ItemState.SUCCEEDED], counts[ItemState.FAILED], 0, None, None, None, False, began, began,
            datetime.now(UTC), spent=spent, projected=spent, parent="1", parent_item=parent_item,
        )  # fmt: skip
        if finisher := job.definition.finisher:
            finish = self._child(job, [None], params)
            finish._finish = lambda ctx: finisher(LocalTask(status, records), ctx)
            result = call(finish)
            ending: dict[str, Any] = (
                {"finish_error": describe(result)} if isinstance(result, Exception) else {"result": result}
            )
            status = replace(status, spent=spent, projected=spent, **ending)
        return LocalTask(status, records)

    def _child(self, job: Job[Any], item: object, params: dict[str, Any]) -> "ItemRun":
        parent = self._parent
        child = type(parent)(job, item, params=params, remote=parent._remote, cache=parent.cache)
        child._depth, child._stand_in = parent._depth + 1, parent._stand_in
        return child
