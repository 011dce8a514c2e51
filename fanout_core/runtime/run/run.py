"""One run of a user's function, from its claim to its outcome."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from types import CoroutineType
from typing import Any, Protocol, TypeVar

from fanout_core.model import grading, typed
from fanout_core.model.errors import Interrupted, Misuse, OutsideRun, Parked
from fanout_core.model.states import Outcome
from fanout_core.model.values import Params
from fanout_core.runtime.broker.session import Session
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.run import outcome
from fanout_core.runtime.run.blocking import block_on, finish
from fanout_core.runtime.run.definition import Definition
from fanout_core.runtime.run.scope import Call, Scope, current_scope
from fanout_core.store.run import steps
from fanout_core.store.run.claims import ClaimedTask
from fanout_core.telemetry.traces import NO_SPAN, Span

T = TypeVar("T")
_Ending = tuple[Any, BaseException | None]  # A result, or an error.

_parse = json.JSONDecoder().raw_decode  # Stored params have no space around them, which `loads` would search for.


current_run: ContextVar["Run | None"] = ContextVar("fanout_run", default=None)


class Answers(Protocol):
    """What providers have answered in a run."""

    def judge(self, run: "Run", error: BaseException | None) -> None:
        """The run ends, and some of the answers may have caused its error, or those of its batch's items."""


class Round(Protocol):
    """The calls of a run that wait for a provider's batch."""

    def end(self, run: "Run", error: BaseException) -> None: ...


class Run:
    steps_ended: Future[None] | None = None  # Set if the handler ended with steps that are worth waiting for.
    caches = False  # Its item has steps of its own that are meant for the cache.
    answers: Answers | None = None
    round: Round | None = None
    fatal: BaseException | None = None  # What it ends with, whatever its handler does.

    def __init__(self, job: Definition, policy: Policy, session: Session, claim: Claim, task: ClaimedTask) -> None:
        self.job = job
        self.policy = policy
        self.session = session
        self.claim = claim
        self.task = task
        self.scope = Scope(policy.timeout, session.host.shared, claim.entry, session.limits)
        self.notes = outcome.Notes()
        self.uses: dict[str, Any] = {}  # By stored name: its latest step or map with no key, and its count of sleeps.
        self.copies: list[Future[Any]] = []  # Of cached values, into the item's own steps.

    def execute(self, body: Callable[["Run"], str | None]) -> None:
        """Run an actor's body, which returns its result as JSON. The outcome is left on the claim, to be settled."""
        finish(self._execute(self._call_body, body, block_on))

    async def execute_async(self, body: Callable[["Run"], Awaitable[str | None]]) -> None:
        """The same on the event loop."""
        self.scope.timeout.detach()
        await self._execute(self._await_body, body, asyncio.wrap_future)

    async def _execute(
        self, run_body: Callable[[T], Awaitable[_Ending]], body: T, wait: Callable[[Future[None]], Awaitable[None]]
    ) -> None:
        with self._begin():
            try:
                self._conclude(*await run_body(body))
            finally:
                # The outcome is now fixed. Nothing that the handler left under way can change it.
                if self.steps_ended:
                    await wait(self.steps_ended)
                self.scope.abandon()

    async def _call_body(self, body: Callable[["Run"], str | None]) -> _Ending:
        try:
            return body(self), None
        except BaseException as error:
            return None, error

    def _await_body(self, body: Callable[["Run"], Awaitable[str | None]]) -> Awaitable[_Ending]:
        """It has a task of its own, so that cancelling it cannot cancel the run's end."""
        return asyncio.create_task(self._guarded(body(self)))

    def call(self, fn: Callable[..., Any], *arguments: object) -> Any:
        """Call the user's function, or await an async one, under the timeout."""
        value = self.scope.timeout.call(fn, *arguments)
        return self.wait_for(value) if type(value) is CoroutineType else value

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        """Run an awaitable on the process's event loop, under the timeout."""
        ended: Future[_Ending] = Future()

        async def report() -> None:
            ended.set_result(await self._guarded(awaitable))

        asyncio.run_coroutine_threadsafe(report(), self.session.loop)
        value, error = ended.result()
        if error is not None:
            raise error
        result: T = value
        return result

    def begin(self) -> None:
        """Make it the run of the current context, and start its timeout."""
        current_scope.set(self.scope)
        current_run.set(self)
        self.scope.timeout.start()

    def note_paid(self) -> Call | None:
        """Note a payment that a later run would make again, until the step around it is stored. Returns that step."""
        with self.scope.timeout.lock:
            step = next((call for call in self.scope.enclosing()[::-1] if call.kind == "step"), None)
            self.claim.unsaved |= {step}
            return step

    def _begin(self) -> Span:
        span = self.session.tracer.run(self.claim) if self.session.tracer else NO_SPAN
        self.begin()
        return span

    async def _guarded(self, awaitable: Awaitable[Any]) -> _Ending:
        try:
            return await self.scope.timeout.wait_for(awaitable), None
        except BaseException as error:  # SystemExit too, which would stop the loop for every other item.
            return None, error

    def end_with(self, error: BaseException) -> None:
        """Make this the run's error, even if the handler catches what unwinds it. Its result would have a hole."""
        self.fatal = self.fatal or error

    def called_off(self) -> Interrupted:
        """What to raise in place of a call that must not be made. Only a timeout is the handler's to catch."""
        if not self.scope.timeout.expired:
            self.end_with(Interrupted())
        return Interrupted()

    def wait_for_storing(self, stored: Future[Any]) -> None:
        """Have the run's outcome wait for this."""
        self.scope.wait_for_storing(self.scope.timeout.stand_still(stored))

    def close(self, error: BaseException | None) -> BaseException | None:
        """The handler has returned, or raised this. Returns the error that the run ends with, if any."""
        if self.fatal and error and error is not self.fatal:
            self.fatal.with_traceback(error.__traceback__)
        error = self.fatal or error or (Parked() if self.notes.parked else None)
        if isinstance(error, OutsideRun):
            error = Misuse(str(error)).with_traceback(error.__traceback__)
        for copy in self.copies if error is not None else ():  # Only a later run needs them.
            self.wait_for_storing(copy)
        if self.caches:
            errors = [error, *(each.error for each in self.claim.batch)]  # A batch's handler may return its items'.
            shared = not any(each is not None and grading.may_be_bad_value(each) for each in errors)
            self.wait_for_storing(self.session.steps.then(self.claim, steps.share, shared))
        if self.answers:
            self.answers.judge(self, error)
        if self.round and error is not None:
            self.round.end(self, error)
        self.steps_ended = self.scope.close(error)
        self.uses.clear()  # Or the run would wait for the garbage collector.
        return error

    def _conclude(self, result: str | None, error: BaseException | None) -> None:
        error = self.close(error)
        if error is not None:
            expired, shared = self.scope.timeout.expired, bool(self.claim.followers)
            outcome.record_error(self.claim, self.policy, self.job.permanent, error, expired, self.notes, shared)
        elif self.claim.settlement is None:  # A batch concludes each of its claims itself.
            self.claim.conclude(Outcome.SUCCEEDED, result)

    def params(self) -> Any:
        if model := self.job.catalog.params_models.get(self.job.name):
            return typed.load_params(self.task.params, model, remote=self.task.remote)
        params = Params(_parse(self.task.params)[0])
        params.remote = self.task.remote
        return params
