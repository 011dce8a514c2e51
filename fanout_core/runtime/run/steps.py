"""Steps: values that a handler stores, so that a later run of its item does not pay for them again."""

import asyncio
import contextvars
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

from fanout_core.model import conversion, typed
from fanout_core.model.encoding import check_key, encode_result, fault
from fanout_core.model.errors import Interrupted, InvalidInput, Misuse, Parked
from fanout_core.model.parsing import check_seconds
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import Call, ScopedThreads
from fanout_core.runtime.run.timeout import raise_if_late
from fanout_core.store.run.steps import KEY_MARK, Found
from fanout_core.telemetry.traces import NO_SPAN

T = TypeVar("T")

# Apart from `to_thread`'s, so that steps which wait for a limit cannot keep its holder from making its call.
_threads = ScopedThreads("fanout-step")


class Step:
    """One use of `ctx.step` or `ctx.astep`. It ends when its value is stored, even if nobody waits for that."""

    _raised = False
    _of_handler = True  # The handler named it, and Fanout did not make it for a sleep or a provider's call.

    def __init__(
        self,
        run: Run,
        name: str,
        key: object,
        cache: float | None,
        returns: object,
    ) -> None:
        self._name, self._stored_as = name, stored_name(name, key)
        if self._of_handler and run.job.batch and run.claim.counts_in_cap:
            raise Misuse(
                "a batch's handler has no steps, since a later run may have other items; keep its work to one call"
            )
        try:
            self._cache = None if cache is None else check_seconds(cache, "cache")
            self._adapter = None if returns is None else typed.adapter(returns)
        except InvalidInput as error:
            raise Misuse(f"the step {name!r}: {error}", error.field) from None
        if cache is not None and key is None:
            raise Misuse(f"the step {name!r} has `cache`, so it needs a `key` that holds all its inputs", "cache")
        raise_if_late()
        self._run = run
        self._call: Call = run.scope.begin("step")
        self._call.name, self._call.stored_as = name, self._stored_as
        self._alone: asyncio.Task[Any] | Future[Any] | None = None  # What finishes it, if its caller has left.
        if not self._of_handler and name in run.job.catalog.limits:  # A provider's call.
            self._note_providers([name])
        if key is None:
            self._be_the_only_use()
        self._span = tracer.span(f"step {name}") if (tracer := run.session.tracer) else NO_SPAN

    def take(self, fn: Callable[[], Any]) -> Any:
        with self._taking():
            text = self._found(self._load().result())
            if text is None:
                self._check_may_call()
                text = self._store(self._run.scope.timeout.call(fn)).result()
            return self._decoded(text)

    async def take_async(self, fn: Callable[[], Any]) -> Any:
        with self._taking():
            text = self._found(await _wait_for(self._load()))
            if text is None:
                self._check_may_call()
                made = fn() if inspect.iscoroutinefunction(fn) else await self._call_on_a_thread(fn)
                text = await (_wait_for(made) if isinstance(made, Future) else self._finish_on_the_loop(made))
            return self._decoded(text)

    @contextmanager
    def _taking(self) -> Iterator[None]:
        self._call.enter()
        try:
            with self._span:
                yield
        except BaseException:
            self._raised = True
            raise
        finally:
            self._call.leave()
            if self._alone:
                self._call.given_up = True
                self._alone.add_done_callback(lambda _: self._end_unless_storing())
            else:
                self._end_unless_storing()

    def _note_providers(self, names: Iterable[str]) -> None:
        """Asking a provider afresh must reach the steps that hold what it answered."""
        with self._run.scope.timeout.lock:
            for outer in self._run.scope.enclosing():
                outer.providers |= set(names)

    def _be_the_only_use(self) -> None:
        """Numbering the uses instead would swap their values when their order changes."""
        with self._run.scope.timeout.lock:
            earlier, self._run.uses[self._name] = self._run.uses.get(self._name), self
        if earlier and not earlier._raised:
            self._run.scope.end(self._call)
            raise used_twice(self._run, f"the step {self._name!r}", "give each use a `key` that holds its inputs")
        if earlier and isinstance(earlier._alone, asyncio.Task):
            earlier._alone.get_loop().call_soon_threadsafe(earlier._alone.cancel)

    async def _finish_on_the_loop(self, made: Awaitable[Any]) -> str | None:
        """In a task of its own, since a call that is cancelled, as by a sibling's error, is paid for all the same."""

        async def finish() -> tuple[str | None, BaseException | None]:
            try:
                return await _wait_for(self._store(await made)), None
            except BaseException as error:  # asyncio would replace some kinds with its own.
                return None, error

        scope, task = self._run.scope, asyncio.ensure_future(finish())
        if isinstance(self._call.runner, asyncio.Task):
            self._call.runner = task
        try:
            text, error = await asyncio.shield(task)
        except asyncio.CancelledError:
            if scope.timeout.expired or self._run.claim.cancelled or scope.is_waiting(task):
                task.cancel()
                await task
            else:
                self._alone = task
            raise
        if error is not None:
            raise error
        return text

    async def _call_on_a_thread(self, fn: Callable[[], Any]) -> Any:
        """Returns what `fn` gave if that is to be awaited, and otherwise the storing of its value."""

        def make() -> tuple[Any, BaseException | None]:
            try:
                value = fn()
                return value if inspect.isawaitable(value) else self._store(value), None
            except BaseException as error:  # asyncio would replace some kinds with its own.
                return None, error

        made = _threads.submit(contextvars.copy_context().run, make)
        try:
            value, error = await asyncio.wrap_future(made)
        except asyncio.CancelledError:
            self._alone = made  # A thread cannot be cancelled.
            raise
        if error is not None:
            raise error
        return value

    def _check_may_call(self) -> None:
        """A run that is handed back here loses nothing, since all that it has paid for is stored."""
        run = self._run
        if run.scope.closed:
            raise Interrupted
        if run.notes.lacks_answer and self._of_handler:
            raise Parked
        if run.claim.must_stop(run.session.host.shared.draining):
            raise run.called_off()

    def _load(self) -> Future[Found]:
        run = self._run
        return run.scope.timeout.stand_still(run.session.steps.load(run.claim, self._stored_as, self._cache))

    def _found(self, found: Found) -> str | None:
        run = self._run
        self._span.set("source", "call" if found.value is None else "cache" if found.cached else "replay")
        if found.value is None:
            return None
        if found.providers:
            self._note_providers(found.providers)
        if found.cached:
            run.copies.append(self._write(found.value, None, copy=True))
        elif self._cache:
            run.caches = True
        if self._of_handler:
            run.notes.replayed = self._name
        return found.value

    def _store(self, value: object) -> Future[str | None]:
        if self._call.lacks_answer:  # Its function has caught what should have unwound it.
            raise Parked
        self._call.storing = True
        try:
            stored = self._run.scope.timeout.stand_still(self._save(value))
        except BaseException:
            self._call.storing = False
            raise
        stored.add_done_callback(self._end_stored)
        return stored

    def _save(self, value: Any) -> Future[str | None]:
        run, text = self._run, encode_result(value, f"the step {self._name!r}")
        cache = self._cache if self._cache and self._fits(text) else None
        run.caches |= cache is not None
        return self._write(text, cache)

    def _write(self, text: str, cache: float | None, copy: bool = False) -> Future[str | None]:
        called = json.dumps({"refreshed_by": [self._name, *self._call.providers]}) if self._call.providers else None
        return self._run.session.steps.save(self._run.claim, self._stored_as, text, cache, copy, (called, None))

    def _end_stored(self, _stored: object) -> None:
        with self._run.scope.timeout.lock:
            self._run.claim.unsaved -= {self._call}
            self._run.scope.end(self._call)

    def _fits(self, text: str) -> bool:
        """A value that does not fit is the item's, since it was paid for. No other item gets it."""
        try:
            if self._adapter:
                self._adapter.validate_json(text)
        except Exception:
            return False
        return True

    def _decoded(self, text: str | None) -> Any:
        if text is None:
            raise Interrupted  # The claim no longer stands, so the step was not stored.
        try:
            return self._adapter.validate_json(text) if self._adapter else json.loads(text)
        except ValidationError as error:
            raise Misuse(
                f"the stored value of the step {self._name!r} does not fit `returns`: {typed.describe_faults(error)}. "
                "Correct the type and retry, or redo the item with this step in `refresh`"
            ) from None

    def _end_unless_storing(self) -> None:
        if not self._call.storing:
            self._run.scope.end(self._call)


async def _wait_for(answer: Future[T]) -> T:
    return answer.result() if answer.done() else await asyncio.wrap_future(answer)


def stored_name(name: str, key: object) -> str:
    try:
        check_key(name)
    except InvalidInput as error:
        raise Misuse(f"bad step name: {error}") from None
    try:
        return name if key is None else name + KEY_MARK + conversion.digest(key)
    except (TypeError, ValueError, RecursionError) as error:
        raise Misuse(f"the step {name!r}: its key is not JSON: {fault(key, error)}", "key") from None


def used_twice(run: Run, what: str, remedy: str) -> Misuse:
    """The error fails the item even if the handler catches it."""
    error = Misuse(f"{what} is used twice in one run, and would give its first value both times; {remedy}")
    run.end_with(error)
    return error
