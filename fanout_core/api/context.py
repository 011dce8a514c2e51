"""What a handler is given beside its item."""

import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from fanout_core.api.task import Task
from fanout_core.model.errors import Misuse
from fanout_core.model.values import Item
from fanout_core.runtime.run import log_lines, parking, spending
from fanout_core.runtime.run.limit_block import LimitBlock
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.steps import Step
from fanout_core.runtime.run.timeout import raise_if_late
from fanout_core.store.run.claims import ON_PAUSE

if TYPE_CHECKING:
    from fanout_core.api.job import Job
    from fanout_core.documents import Document

T = TypeVar("T")


class Context:
    """One run of one item, or of a task's `on_finish` or `on_pause`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._params: Any = None

    @property
    def task_id(self) -> str:
        return str(self._run.task.id)

    @property
    def params(self) -> Any:
        """The task's params, in a copy of this run's own: an instance of the job's model, or otherwise Params."""
        if self._params is None:  # On Python 3.11, cached_property makes all threads share one lock.
            self._params = self._run.params()
        return self._params

    @property
    def remote(self) -> bool:
        """Whether the task came through the HTTP API."""
        return self._run.task.remote

    @property
    def attempt(self) -> int:
        """1 plus the retries spent."""
        return self._run.claim.attempt

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every run of this item, and on no other item's. A batch's is that of its items.

        It is new when the item's data is replaced and, inside a step's function, each time that the step is refreshed.
        """
        claim = self._run.claim
        name = ",".join(f"{each.position}v{each.version}".removesuffix("v0") for each in claim.batch)
        if claim.position == ON_PAUSE:
            name += f"/{claim.data}"  # The number of the pause.
        for call in self._run.scope.enclosing():
            if times := claim.refreshed.get(call.name):
                name += f"/{call.name}/{times}"
        return str(uuid.uuid5(uuid.UUID(self._run.task.salt), name))

    @property
    def cancelled(self) -> bool:
        """Whether the task is being cancelled, or this run is replaced, timed out or over. Raise to stop early."""
        scope = self._run.scope
        return self._run.claim.cancelled or scope.timeout.expired or scope.ended

    def log(self, message: object, /, **fields: Any) -> None:
        """Write to the worker's log and the task's events. The message and the fields are each cut to 7,000 bytes."""
        self._run.session.log(self._run.claim, log_lines.text_of(message), log_lines.safe_fields(fields))
        raise_if_late()

    def file(self, item: Item) -> AbstractContextManager[Path]:
        """In `with`, a local path to the file at `item.data["path"]`. One in an object store is downloaded first.

        If the task came through the HTTP API, the file must be an uploaded one. Another group's upload is refused.
        """
        from fanout_core.files.uploads import local_file

        return local_file(item, remote=self.remote, may_read=partial(self._run.session.may_read, self._run.task.id))

    def read_document(
        self,
        source: Item | Path | str,
        *,
        encoding: str | None = None,
        max_characters: int | None = None,
        cache: float | None = None,
        limit: str | None = None,
    ) -> "Document":
        """The text, by page, of a path, an object store's URL or an item that has one. A bad file is a PermanentError.

        Only uploads may lie outside FANOUT_DOCUMENTS_ROOT, which a task that came through the HTTP API needs for any
        other file. With `cache`, in seconds, the step `parse` keeps the text by the file's content. `limit` names a
        limit to hold while the file is parsed.
        """
        from fanout_core.api.reading import Reading

        return Reading(self, source, encoding, max_characters, cache, limit).take()

    async def aread_document(
        self,
        source: Item | Path | str,
        *,
        encoding: str | None = None,
        max_characters: int | None = None,
        cache: float | None = None,
        limit: str | None = None,
    ) -> "Document":
        """`read_document` for async handlers."""
        from fanout_core.api.reading import Reading

        return await Reading(self, source, encoding, max_characters, cache, limit).take_async()

    def limit(self, name: str | Mapping[str, float], cost: float = 1) -> LimitBlock:
        """Wait, in `with` or `async with`, for a permit and `cost` units of rate. The wait spends none of the timeout.

        A dict of names and costs takes those limits at one instant. An error that leaves the block can slow them down
        or hold them, for every worker.
        """
        if isinstance(name, str):
            return LimitBlock(self._run, {name: cost})
        if not isinstance(name, Mapping) or cost != 1:
            raise Misuse(
                f"ctx.limit takes a name and a cost, or one dict of names and costs, not {name!r:.80}", "limit"
            )
        return LimitBlock(self._run, name)

    def spend(self, /, **amounts: float | Decimal) -> None:
        """Add to the named totals of the item and its task, such as `usd` and `tokens`, however the run ends."""
        spending.spend(self._run, amounts)

    @overload
    def step(
        self, name: str, fn: Callable[[], Any], *, key: Any = None, cache: float | None = None, returns: type[T]
    ) -> T: ...

    @overload
    def step(
        self, name: str, fn: Callable[[], T], *, key: Any = None, cache: float | None = None, returns: Any = None
    ) -> T: ...

    def step(
        self, name: str, fn: Callable[[], Any], *, key: Any = None, cache: float | None = None, returns: Any = None
    ) -> Any:
        """Store `fn`'s value, of up to 4 MiB as JSON. A later run of this item gets it without calling `fn`.

        A step is found by its name and `key`, and a run may use a name with no key only once. With `cache`, in seconds,
        the job's tasks in the same group share the value, unless its own item fails on it.
        Every run gets the value as JSON gives it back or, with `returns`, rebuilt as that type.
        """
        return Step(self._run, name, key, cache, returns).take(fn)

    @overload
    async def astep(
        self, name: str, fn: Callable[[], Any], *, key: Any = None, cache: float | None = None, returns: type[T]
    ) -> T: ...

    @overload
    async def astep(
        self,
        name: str,
        fn: Callable[[], Awaitable[T]],
        *,
        key: Any = None,
        cache: float | None = None,
        returns: Any = None,
    ) -> T: ...

    @overload
    async def astep(
        self, name: str, fn: Callable[[], T], *, key: Any = None, cache: float | None = None, returns: Any = None
    ) -> T: ...

    async def astep(
        self, name: str, fn: Callable[[], Any], *, key: Any = None, cache: float | None = None, returns: Any = None
    ) -> Any:
        """`step` for async handlers. `fn` may return an awaitable. A plain function is called on a thread."""
        return await Step(self._run, name, key, cache, returns).take_async(fn)

    def map(self, name: str, job: "Job[Any] | str", items: Iterable[Any] | None, params: Any = None) -> Task:
        """Submit a subtask, once, and give up this item's thread and its place under the cap until that has closed.

        The handler then runs again from the top, and this call returns the subtask, which may have failed items.
        """
        subtask: Task = parking.Map(self._run, name, job, items, params).take()
        return subtask

    async def amap(self, name: str, job: "Job[Any] | str", items: Iterable[Any] | None, params: Any = None) -> Task:
        """`map` for async handlers."""
        subtask: Task = await parking.Map(self._run, name, job, items, params).take_async()
        return subtask

    def sleep(self, name: str, seconds: float) -> None:
        """Give up this item's thread and place for a while. The handler then runs again from the top, and gets past."""
        parking.Sleep(self._run, name, seconds).take()

    async def asleep(self, name: str, seconds: float) -> None:
        """`sleep` for async handlers."""
        await parking.Sleep(self._run, name, seconds).take_async()
