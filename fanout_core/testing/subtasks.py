"""Subtasks in a test with no database. Each runs at once, an item after the other, and nothing is retried.

A worker's own actors list, run and finish it. This only does with their outcomes what the database would.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from fanout_core.api import Job, Task
from fanout_core.api.results.parts import guarded
from fanout_core.api.submission.options import unknown_job
from fanout_core.api.submission.subtasks import AppTasks, new_subtask
from fanout_core.model import money
from fanout_core.model.errors import InvalidInput, Misuse, NotFound, UnknownJob
from fanout_core.model.states import ItemState, Outcome, TaskState, parse_state
from fanout_core.model.values import ItemRecord, TaskStatus
from fanout_core.runtime.actors import finisher, manager
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.tracebacks import without_traceback
from fanout_core.store.run.claims import MANAGER, ON_FINISH, ClaimedTask
from fanout_core.store.task.spooling import encoded
from fanout_core.tables import frames

if TYPE_CHECKING:
    from fanout_core.testing.handler import ItemRun

_ids = count(2)
_Items = list[tuple[str | None, str]]  # Keys, and data as JSON.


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

    def to_pandas(self) -> Any:
        return frames.to_pandas(self.items(), {})

    def to_polars(self) -> Any:
        return frames.to_polars(self.items(), {})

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
        return cast(Task, self._parent._tasks[number])

    def predates_retry(self, run: Run, subtask: int) -> bool:
        return False

    def ended(self, run: Run, subtask: int) -> Task:
        task = cast(LocalTask, self.get(subtask))
        return cast(Task, LocalTask(task.status(), list(task.items()), checked=False))

    def submit(
        self, run: Run, step: str, job: object, items: Iterable[Any] | None, params: object, earlier: int | None
    ) -> int:
        parent = self._parent
        jobs = cast(AppTasks, parent.job.definition.tasks).jobs
        try:
            if not isinstance(job, Job) and job not in jobs:
                raise UnknownJob(unknown_job(str(job), jobs))
            job = job if isinstance(job, Job) else jobs[str(job)]
            catalog = job.definition.catalog
            new = new_subtask(run, catalog.jobs[job.name], catalog, items, params, declared=True)
            given = None if items is None else list(encoded(items))
        except (InvalidInput, UnknownJob) as error:
            raise Misuse(f"ctx.map: {error}") from None
        task = run.task._replace(id=next(_ids), params=new.params, depth=run.task.depth + 1)
        parent.subtasks.append(_Subtask(parent, job, task).run(given, run.claim))
        run.session.steps.save(run.claim, step, json.dumps(str(task.id)), None)
        return task.id


class _Subtask:
    def __init__(self, parent: "ItemRun", job: Job[Any], task: ClaimedTask) -> None:
        self._parent = parent
        self._job = job
        self._task = task
        self._items: _Items = []
        self._parts: dict[tuple[int, ...], ItemRun] = {}  # By the positions of the messages that ran together.
        self._ended: dict[int, tuple[Any, str | None]] = {}  # The result and the error of each position.

    @property
    def spent(self) -> money.Amounts:
        return reduce(money.add, (part.spent for part in self._parts.values()), {})

    def run(self, given: _Items | None, made_by: Claim) -> LocalTask:
        job, began = self._job, datetime.now(UTC)
        if given is None:
            self._settle([MANAGER])
        else:
            self._items = given
        self._settle(list(range(len(self._items))), job.definition.batch or 1)
        records, error = self._records(), self._ended.get(MANAGER, (None, None))[1]
        counts = Counter(record.state for record in records)
        status = TaskStatus(
            str(self._task.id), job.name, job.queue, None, 0, json.loads(self._task.params),
            TaskState.FAILED if error else TaskState.COMPLETED, len(records), counts[ItemState.SUCCEEDED],
            counts[ItemState.FAILED], 0, error, None, None, False, began, began, datetime.now(UTC),
            spent=self.spent, projected=self.spent, parent=str(made_by.task_id), parent_item=made_by.key,
        )  # fmt: skip
        tasks = self._parent._tasks
        tasks[self._task.id] = LocalTask(status, records)
        if job.definition.finisher:
            self._settle([ON_FINISH])
            result, error = self._ended[ON_FINISH]
            status = replace(status, result=result, finish_error=error, spent=self.spent, projected=self.spent)
            tasks[self._task.id] = LocalTask(status, records)
        return tasks[self._task.id]

    def _settle(self, positions: list[int], size: int = 1, deferrals: int = 0) -> None:
        """Run the messages at these positions, `size` at a time, until each has an outcome."""
        for start in range(0, len(positions), size):
            some = positions[start : start + size]
            claims = self._execute(some, deferrals)
            again: dict[Outcome, list[int]] = {Outcome.SPLIT: [], Outcome.DEFERRED: []}
            for position, claim in zip(some, claims, strict=True):
                ended = claim if claim.settlement else claims[0]  # The end of a whole call is on its first claim.
                assert ended.settlement is not None
                outcome, payload = ended.settlement.outcome, ended.settlement.payload
                if outcome is Outcome.SUCCEEDED:
                    self._ended[position] = json.loads(payload or "null"), None
                elif not isinstance(ended.error, Exception) or outcome not in (Outcome.FAILED, *again):
                    # Nobody could resume a paused task, and an interrupt is meant for the test.
                    raise cast(BaseException, ended.error)
                elif outcome is Outcome.FAILED:
                    self._ended[position] = None, without_traceback(payload or "")
                else:
                    again[outcome].append(position)
            self._settle(again[Outcome.SPLIT], (len(some) + 1) // 2, deferrals)
            self._settle(again[Outcome.DEFERRED], size, deferrals + 1)

    def _execute(self, positions: list[int], deferrals: int) -> list[Claim]:
        first, together = positions[0], tuple(positions)
        if together not in self._parts:
            items = [self._items[position] if position >= 0 else (None, "null") for position in positions]
            self._parts[together] = self._parent._part(self._job, self._task, items)
        part = self._parts[together]
        body = self._list if first == MANAGER else finisher.finish if first == ON_FINISH else part._actor.process
        return part._execute(body, first, deferrals).claim.batch

    def _list(self, run: Run) -> None:
        with manager.as_misuse():
            self._items = list(encoded(manager.listing(run)))

    def _records(self) -> list[ItemRecord]:
        spent: dict[int, money.Amounts] = {}
        for positions, part in self._parts.items():
            for position, share in zip(positions, part._shares(), strict=True):
                spent[position] = money.add(spent.get(position, {}), share)
        records = []
        for position, (key, data) in enumerate(self._items):
            result, error = self._ended[position]
            state = ItemState.SUCCEEDED if error is None else ItemState.FAILED
            records.append(
                ItemRecord(
                    str(key), json.loads(data), state, result, error, 1, position, str(self._task.id), spent[position]
                )
            )
        return records
