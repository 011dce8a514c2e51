"""A handle on one submitted task."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from fanout_core.api.backend import Backend
from fanout_core.api.results import calls, checking
from fanout_core.api.script import console
from fanout_core.api.script.running import Runner
from fanout_core.api.submission import editing
from fanout_core.api.watching.following import Follower
from fanout_core.api.watching.polling import Watch, blocking, endings, status_of, watch_events, watch_items
from fanout_core.model import money
from fanout_core.model.calls import Call
from fanout_core.model.errors import Conflict, FanoutError, InvalidInput, no_such_task
from fanout_core.model.frames import Items, keyed
from fanout_core.model.parsing import check_economy
from fanout_core.model.states import Changed, ItemState
from fanout_core.model.values import Event, FailedRun, ItemDetails, ItemRecord, TaskStatus, Waiting
from fanout_core.store.connection.caller_transaction import CallerConnection
from fanout_core.store.operation import task_workers, waiting
from fanout_core.store.run import claims, history, orders
from fanout_core.store.task import tasks
from fanout_core.tables import frames, preview
from fanout_core.tables.comparison import Comparison

if TYPE_CHECKING:
    from fanout_core.api.aio import AsyncTask


class Task:
    """One submission of a job. It holds no state of its own, so any program on any pod can have one."""

    def __init__(self, backend: Backend, number: int) -> None:
        self._backend = backend
        self._number = number

    @property
    def id(self) -> str:
        return str(self._number)

    @property
    def params(self) -> dict[str, Any]:
        """The params that it was submitted with."""
        return self.status().params

    @property
    def aio(self) -> "AsyncTask":
        """The same names for asyncio."""
        from fanout_core.api.aio import AsyncTask

        return AsyncTask(self)

    def status(self) -> TaskStatus:
        """A snapshot of its state and counters."""
        return self._status()

    def wait(self, timeout: float | None = None, stop_on_pause: bool = False) -> TaskStatus:
        """Return its status once it has closed and `on_finish` has ended.

        With `stop_on_pause`, it also returns once the task is paused and nothing of it runs.
        Raises TimeoutError, which says why, after `timeout` seconds. It waits through a restart of the database.
        """
        watch = endings(self._backend, [self._number], timeout, stop_on_pause)
        [status] = blocking(self._backend, watch, self._number)
        return status

    def run(self, *, threads: int | None = None, progress: bool = True) -> "Task":
        """Work on this task, and no other, in this process until it is done, or is paused and nothing of it runs.

        `threads` defaults to its queue's cap. An interrupt pauses the task, and the next `run` carries on.
        Any other pause needs `resume`.
        """
        return Runner(self._backend, threads, progress).run(lambda: self)

    def waiting(self) -> Waiting | None:
        """What holds it back, or None if it is done or all that is left of it is running."""
        return waiting.reasons(self._backend.db, [self._number]).get(self._number)

    def events(self, after: int | None = None) -> Iterator[Event]:
        """Stream its current progress, its kept log lines past the event `after`, what happens next, and `done`.

        Progress from before the call is never replayed. It waits through a restart of the database.
        """
        return blocking(self._backend, watch_events(self._backend, self._number, Follower(after)), self._number)

    def items(self, state: ItemState | str | None = None, follow: bool = False) -> Iterator[ItemRecord]:
        """Stream its items in submission order: all of them, or those in one state. No transaction stays open.

        With `follow`, it waits for each item's outcome in turn, and ends when the task has closed.
        """
        return blocking(self._backend, self._watch_items(state, follow))

    def item(self, key: str) -> ItemDetails:
        """One item's record, with the `history` of its failed runs and its stored `steps`. Raises NotFound."""
        return editing.item(self._backend, self._number, key)

    def to_pandas(self) -> Any:
        """The columns of an export as a pandas frame, with their types, in the order of submission."""
        return frames.to_pandas(self.items(), tasks.column_types(self._backend.db, self._number))

    def to_polars(self) -> Any:
        """The same as a Polars frame. A column whose values have no one type comes as text."""
        return frames.to_polars(self.items(), tasks.column_types(self._backend.db, self._number))

    def compare(self, other: Any, *, key_column: str | None = None, columns: Iterable[str] | None = None) -> Comparison:
        """Score its answers against another task's, or known ones: a frame, a file's path or a list of rows.

        Each column that both sides have is scored, or those in `columns`. A key of `other` with no answer is a miss.
        """
        from fanout_core.api.aio import AsyncTask

        if isinstance(other, Task | AsyncTask):
            theirs = checking.answers_of(other._backend, other._number)
            return checking.compare(self._backend, self._number, theirs, columns)
        return checking.compare_with_known(self._backend, self._number, other, key_column, columns)

    def correct(self, key: str, values: Mapping[str, Any]) -> None:
        """Store a person's values for some columns of one item. Exports, frames and comparisons use and mark them.

        The handler's result stays on record. A redo keeps the correction, and replacing the item's data drops it.
        """
        checking.correct(self._backend, self._number, key, values)

    def uncorrect(self, key: str, columns: Iterable[str] | None = None) -> None:
        """Take back an item's corrections: all of them, or those of some columns."""
        checking.uncorrect(self._backend, self._number, key, columns)

    def calls(self, key: str | None = None) -> Iterator[Call]:
        """Stream its calls through providers, or one item's: item by item, each in order, and then its subtasks'."""
        position = None if key is None else editing.position_of(self._backend, self._number, key)
        return calls.of_task(self._backend, self._number, position)

    def failed_runs(self) -> list[FailedRun]:
        """The failed runs of its listing and its hooks, oldest first. An item's are in `item(key).history`."""
        runs = history.failed_runs(self._backend.db, self._number, claims.MANAGER, claims.ON_FINISH, claims.ON_PAUSE)
        self.status()  # Raises if the task has been deleted.
        return runs

    def pause(self) -> None:
        """Start nothing new but what a worker already holds. Running items finish and are recorded."""
        self._control("pause")

    def resume(
        self,
        budget: Mapping[str, Any] | None = None,
        *,
        economy: bool | float | None = None,
        reorder: bool = False,
        on_workers: bool = False,
    ) -> None:
        """Carry on after a pause. A `budget` replaces the task's own, and counts what it has spent; {} removes it.

        `economy` is as for `submit`, and False ends it. A number counts from now.
        With `reorder`, the calls of batches that are still out of reach are asked again, and may be paid for twice.
        With `on_workers`, the workers take a task that a script made with `run`, and use their own code for it.
        """
        amounts = None if budget is None else money.check_amounts(budget, "budget")
        if economy is not None:
            seconds = check_economy(economy)
            editing.check_is_root(self._backend.db, self._number, "resume")
            orders.set_economy(self._backend.db, self._number, seconds)
        if reorder:
            editing.check_is_root(self._backend.db, self._number, "resume")
            orders.let_go(self._backend.db, self._number)
        self._control("resume", amounts)
        if on_workers:
            task_workers.give_to_workers(self._backend.db, self._number)

    def cancel(self) -> None:
        """Cancel the waiting items. Running ones finish and are recorded, and then the task closes."""
        self._control("cancel")

    def retry_failed(self, cancelled: bool = True, *, refresh: Iterable[str] = ()) -> None:
        """Reopen a closed task for its failed items, with fresh retries. Steps are kept, but for those in `refresh`.

        Its cancelled items run too, unless `cancelled` is false.
        """
        self._control("retry" if cancelled else "retry_failures", refresh=editing.strings(refresh, "refresh"))

    def add(
        self,
        items: Items | None = None,
        *,
        key_column: str | None = None,
        changed: Changed = "refuse",
        wait: bool = True,
    ) -> int | None:
        """Add items, skipping those that it has, and return how many will run. A closed task reopens for them.

        If it has a key with other data, `changed` says whether to "refuse" with Conflict, or to "replace" or "keep" it.
        A given item with no key is always new. With None, a worker lists the job's items again, and this waits for it.
        It returns None instead if `wait` is false, or no worker can list now. The task stays open until one has.
        """
        items = keyed(items, key_column)
        if items is None:
            return editing.list_again(self._backend, self.status(), changed, wait=wait)
        return editing.add(self._backend, self._number, items, changed)

    def redo(self, keys: Iterable[str], *, refresh: Iterable[str] = ()) -> int:
        """Run these items again, whatever their outcome, and return how many had one. A closed task reopens for them.

        They compute the steps named in `refresh` afresh, even cached ones. An unknown key raises NotFound.
        """
        return editing.redo(self._backend, self.status(), keys, refresh)

    def rerun(
        self,
        params: Mapping[str, Any] | BaseModel | None = None,
        *,
        key: str | None = None,
        priority: int | EllipsisType = ...,
        max_failed: int | str | EllipsisType | None = ...,
        group: str | EllipsisType | None = ...,
        budget: Mapping[str, Any] | EllipsisType | None = ...,
        sample: int | EllipsisType | None = ...,
        economy: bool | float | EllipsisType = ...,
        refresh: Iterable[str] = (),
        connection: "CallerConnection | None" = None,
    ) -> "Task":
        """Submit a new task on the same items. Each of `submit`'s options but `key` defaults to this task's.

        `params` replaces all the params, so pass `task.params | {...}` to change some.
        It computes the steps named in `refresh` afresh, even cached ones. A rerun of a script's task is a script's too.
        """
        given = {"priority": priority, "max_failed": max_failed, "group": group, "budget": budget, "sample": sample}
        changes: dict[str, Any] = {
            name: value for name, value in (given | {"economy": economy}).items() if value is not ...
        }
        changes |= {"params": params, "key": key, "refresh": refresh, "script_only": True}
        return Task(self._backend, editing.rerun(self._backend, self._number, changes, connection))

    def delete(self) -> None:
        """Remove a task that has ended, with all that is kept of it, and free its key."""
        editing.delete(self._backend, self._number)

    def _status(self) -> TaskStatus:
        return status_of(self._backend, self._number)

    def _watch_items(self, state: ItemState | str | None, follow: bool) -> Watch[ItemRecord]:
        return watch_items(self._backend, self._number, state, follow)

    def _control(self, action: tasks.Action, budget: money.Amounts | None = None, refresh: Sequence[str] = ()) -> None:
        db, verb = self._backend.db, action.removesuffix("_failures")
        if verb in ("resume", "retry"):
            editing.check_is_root(db, self._number, verb)
        if budget is None:
            state, allowed = tasks.control(db, self._number, action, refresh)
        else:
            state, allowed = tasks.resume_with_budget(db, self._number, budget)
        if state is None:
            raise no_such_task(self.id)
        if not allowed:
            raise Conflict(f"cannot {verb} task {self.id} while it is {state}")
        # Workers and the sweeper carry this on if the caller goes away.
        while action in ("pause", "cancel") and tasks.clear_batch(db, self._number):
            pass

    def _repr_html_(self) -> str:
        """What a notebook shows: its first items, or after a sample the first that succeeded."""
        try:
            status = self.status()
            sampled = status.succeeded and status.settled < (status.total or 0)
            summary = f"Task {self.id} of {status.job} is {status.state} ({console.counts(status)})"
            return preview.as_html(summary, status.total or 0, self.items(ItemState.SUCCEEDED if sampled else None))
        except FanoutError as error:
            return preview.as_html(f"Task {self.id}: {error}", 0, ())

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and (other._backend, other._number) == (self._backend, self._number)

    def __hash__(self) -> int:
        return hash(self._number)


def numbers_of(backend: Backend, given: Iterable[object]) -> list[int]:
    """The numbers of tasks to wait for, which must all be this app's."""
    numbers = []
    for task in given:
        if not isinstance(task, Task) or task._backend is not backend:
            raise InvalidInput(f"wait takes tasks of this app, not {task!r:.80}", "tasks")
        numbers.append(task._number)
    return numbers
