"""A job: how to list items, how to process one, and what to do at the end."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import BaseModel

from fanout_core.api.backend import Backend
from fanout_core.api.context import Context
from fanout_core.api.script.running import Runner
from fanout_core.api.submission import submitting
from fanout_core.api.submission.options import Options
from fanout_core.api.task import Task
from fanout_core.files.sheets import Export, Rows
from fanout_core.model.errors import InvalidInput
from fanout_core.model.frames import Items, keyed
from fanout_core.model.values import Item, ItemRecord
from fanout_core.runtime import actors
from fanout_core.runtime.run.definition import Definition
from fanout_core.store.connection.caller_transaction import CallerConnection

if TYPE_CHECKING:
    from fanout_core.api.aio import AsyncJob

R = TypeVar("R")
Lister = Callable[[Any], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any]]]
Finisher = Callable[[Task], Any] | Callable[[Task, Context], Any]
_Lister = TypeVar("_Lister", bound=Lister)
_Finisher = TypeVar("_Finisher", bound=Finisher)
_Workbook = TypeVar("_Workbook", bound=Callable[[Export], Rows])
_Unavailable = TypeVar("_Unavailable", bound=Callable[[], Mapping[str, str]])
_OnItem = TypeVar("_OnItem", bound=Callable[[ItemRecord, Any], Any])


class Job(Generic[R]):
    """What `@app.job` makes of a handler. Calling it calls the handler."""

    def __init__(self, backend: Backend, definition: Definition) -> None:
        _check_arguments(definition.handler, f"the handler of {definition.name!r}", "item", "ctx")
        self._backend = backend
        self._broker = backend.broker
        self._catalog = definition.catalog
        self.definition = definition
        self.__doc__ = definition.handler.__doc__
        for functions in (self._catalog.workbooks, self._catalog.unavailable):
            functions.pop(self.name, None)  # A notebook may declare a job again.

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def queue(self) -> str:
        return self.definition.queue

    @property
    def aio(self) -> "AsyncJob":
        """The same names for asyncio."""
        from fanout_core.api.aio import AsyncJob

        return AsyncJob(self)

    def __call__(self, item: Item | list[Item], ctx: Context) -> R:
        result: R = self.definition.handler(item, ctx)
        return result

    def items(self, fn: _Lister) -> _Lister:
        """Decorate the function that lists a task's items from its params. It runs when `submit` gets no items."""
        _check_arguments(fn, f"the `items` function of {self.name!r}", "params")
        self.definition.lister = fn
        self._catalog.jobs[self.name] = replace(self._catalog.jobs[self.name], has_items=True)
        return fn

    def on_item(self, fn: _OnItem) -> _OnItem:
        """Decorate the function that gets each final outcome, as an ItemRecord, and a SQLAlchemy connection.

        What it writes on that connection commits exactly once.
        """
        _check_arguments(fn, f"the `on_item` function of {self.name!r}", "record", "connection")
        if inspect.iscoroutinefunction(fn):
            raise InvalidInput(f"the `on_item` function of {self.name!r} cannot be async, as its connection is not")
        declared, self.definition.on_item = self.definition.on_item, fn
        self._catalog.jobs[self.name] = replace(self._catalog.jobs[self.name], has_on_item=True)
        if declared is None:
            actors.declare_on_item(self._broker, self.definition)
        return fn

    def on_finish(self, fn: _Finisher) -> _Finisher:
        """Decorate the function that runs after each close, in any final state. Its value is the task's result.

        It takes (task), or (task, ctx) to use limits, steps and spending.
        """
        self.definition.finisher = _hook(fn, f"the `on_finish` function of {self.name!r}")
        self._catalog.jobs[self.name] = replace(self._catalog.jobs[self.name], has_finish=True)
        return fn

    def on_pause(self, fn: _Finisher) -> _Finisher:
        """Decorate the function that runs each time that a task pauses by itself. It takes what `on_finish` does.

        That is for its budget, its sample, a refused key or PauseTask. The task's `error` says which.
        """
        self.definition.on_pause = _hook(fn, f"the `on_pause` function of {self.name!r}")
        self._catalog.jobs[self.name] = replace(self._catalog.jobs[self.name], has_on_pause=True)
        return fn

    def workbook(self, fn: _Workbook) -> _Workbook:
        """Decorate the function that lays out the job's xlsx. It takes an Export, and yields (sheet's name, row).

        A row is a dict of headings and cells. One whose cells are all None only adds its columns.
        """
        _check_arguments(fn, f"the `workbook` function of {self.name!r}", "export")
        self._catalog.workbooks[self.name] = fn
        return fn

    def unavailable(self, fn: _Unavailable) -> _Unavailable:
        """Decorate the function that a worker calls as it starts, for the params that it cannot serve, each with why.

        The page will not submit such a param while no worker can serve it.
        """
        _check_arguments(fn, f"the `unavailable` function of {self.name!r}")
        self._catalog.unavailable[self.name] = fn
        return fn

    def submit(
        self,
        items: Items | None = None,
        *,
        key_column: str | None = None,
        params: Mapping[str, Any] | BaseModel | None = None,
        key: str | None = None,
        priority: int = 0,
        max_failed: int | str | None = None,
        group: str | None = None,
        budget: Mapping[str, Any] | None = None,
        sample: int | None = None,
        economy: bool | float = False,
        connection: "CallerConnection | None" = None,
    ) -> Task:
        """Start a task over `items`: Items, JSON values or a table. With None, the job's function lists them.

        A pandas, Polars or Arrow table gives an item for each row, with its key from `key_column` or a unique index.
        The same `key` in a group returns the first task, with any new bounds, or raises Conflict if the work differs.
        A higher `priority` goes first.
        Past `max_failed`, a count or "5%", the task fails and the rest is cancelled.
        Each `group`, such as a customer, takes turns with the others, and its tasks share its turns.
        A `budget`, such as {"usd": 50}, pauses it before it is passed. A `sample` runs that many items, and pauses.
        With `economy`, calls wait for their providers' batches, at half price: for so many seconds, if a number.
        With a SQLAlchemy connection or session, the task exists only if the caller commits.
        """
        options = Options(params, key, priority, max_failed, group, budget, sample, economy)
        return submitting.submit(self._backend, self.name, keyed(items, key_column), options, connection)

    def run(
        self, items: Items | None = None, *, threads: int | None = None, progress: bool = True, **options: Any
    ) -> Task:
        """`submit`, with its options, and then Task.run. With no database URL, it makes an embedded one that lasts.

        No worker takes the task, since it may have other code for the job.
        """
        runner = Runner(self._backend, threads, progress)
        return runner.run(lambda: self._submit_to_run(items, options))

    def _submit_to_run(self, items: Items | None, options: dict[str, Any]) -> Task:
        if options.get("connection") is not None:
            raise InvalidInput("run takes no connection: submit, commit, and then call the task's run", "connection")
        self._backend.prepare()
        inspect.signature(self.submit).bind(items, **options)  # Options has more fields than users may give.
        given = {name: value for name, value in options.items() if name != "connection"}
        items = keyed(items, given.pop("key_column", None))
        own = Options(**given, script_only=True)
        return submitting.submit(self._backend, self.name, items, own)

    def __repr__(self) -> str:
        return f"Job({self.name!r})"


def _hook(fn: Callable[..., Any], what: str) -> Callable[[Task, Context], Any]:
    if _takes(fn, "task", "ctx") and (not _takes(fn, "task") or "ctx" in inspect.signature(fn).parameters):
        return fn
    _check_arguments(fn, what, "task")
    return lambda task, ctx: fn(task)


def _check_arguments(fn: Callable[..., Any], what: str, *names: str) -> None:
    """A wrong signature would otherwise fail every item, on every retry."""
    if not _takes(fn, *names):
        raise InvalidInput(f"{what} must take the arguments ({', '.join(names)})")


def _takes(fn: Callable[..., Any], *names: str) -> bool:
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*names)
    except TypeError:
        return False
    return True
