"""The block that `ctx.limit` returns."""

import asyncio
import random
import time
from collections.abc import Mapping
from types import TracebackType

from fanout_core.model import grading
from fanout_core.model.encoding import describe
from fanout_core.model.errors import Misuse, RetryLater, TimedOut
from fanout_core.runtime.limits.client import LimitClient
from fanout_core.runtime.limits.outage import LONG_WAIT
from fanout_core.runtime.limits.permit import Permit
from fanout_core.runtime.limits.report import End
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import Call
from fanout_core.runtime.run.timeout import raise_if_late
from fanout_core.telemetry.tally import LIMIT_WAIT
from fanout_core.telemetry.traces import NO_SPAN, Span

_MAX_COST = 10**15  # Whole numbers up to here are exact as floats.
_ERROR_LENGTH = 300


class Grant:
    """What `with ctx.limit(...) as grant` gives."""

    def __init__(self, limits: LimitClient, permit: Permit) -> None:
        self._limits = limits
        self._permit = permit
        self._costs = dict(permit.costs)

    def correct(self, name: str, cost: float) -> None:
        """Replace the call's estimated cost on a limit with the real one. The difference is given back or owed."""
        if name not in self._costs:
            raise Misuse(f"this block did not take the limit {name!r:.80}; it took: {', '.join(self._costs)}", "limit")
        owed, self._costs[name] = _check_cost(cost) - self._costs[name], cost
        if owed:
            self._limits.correct(self._permit, name, owed)


class LimitBlock:
    """Use it with `with` or `async with`. With `unless_held`, entering raises Held instead of waiting out an outage."""

    blameless = False  # It was left with an outage error that is no item's fault.

    def __init__(self, run: Run, costs: Mapping[str, float], unless_held: bool = False) -> None:
        self._unless_held = unless_held
        self._declared = run.job.catalog.limits
        if not costs:
            raise Misuse("ctx.limit needs at least one limit", "limit")
        for name in costs:
            if name not in self._declared:
                known = ", ".join(self._declared) or "none"
                raise Misuse(f"unknown limit {name!r:.80}; declared with app.limit: {known}", "limit")
        self._run = run
        self._limits = run.session.limits
        self._costs = {name: _check_cost(costs[name]) for name in self._declared if name in costs}
        self._first = next(iter(self._costs))
        self._entered: list[tuple[Call, Permit]] = []

    def __enter__(self) -> Grant:
        if asyncio._get_running_loop() is not None:
            raise Misuse(f"use `async with ctx.limit({self._first!r})` in async code: `with` would block other items")
        call, permit = self._request()
        try:
            with self._waiting():
                for turn in self._limits.turns(permit):
                    if (seconds := self._seconds_until(turn.result())) > 0:
                        time.sleep(seconds)
            return self._enter(call, permit)
        except BaseException:
            self._run.scope.end(call)
            raise

    async def __aenter__(self) -> Grant:
        call, permit = self._request()
        try:
            with self._waiting():
                for turn in self._limits.turns(permit):
                    if (seconds := self._seconds_until(await asyncio.wrap_future(turn))) > 0:
                        await asyncio.sleep(seconds)
            return self._enter(call, permit)
        except BaseException:
            self._run.scope.end(call)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._run.scope.end(self._leave(error))

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # `gather` can raise before the tasks that it made have begun. They take their first step before this.
        asyncio.get_running_loop().call_soon(self._run.scope.end, self._leave(error))

    def _request(self) -> tuple[Call, Permit]:
        raise_if_late()
        if self._run.claim.must_stop(draining=False):
            raise self._run.called_off()
        scope, permit = self._run.scope, Permit(self._run.claim, self._costs, unless_held=self._unless_held)
        if rests := self._run.notes.rests:
            permit.not_before = max((rests[name][1] for name in self._costs if name in rests), default=0)
        if enclosing := scope.enclosing():
            order = list(self._declared)
            later = set(order[order.index(self._first) :])
            for call in enclosing:
                if (outer := call.own_permit) is None:
                    continue
                if (clash := later.intersection(outer.costs)) and scope.timeout.expired:
                    scope.end(call)  # The timeout may have landed as that block was closing.
                    continue
                if clash:
                    raise Misuse(
                        f"taking the limit {self._first!r} inside {min(clash)!r} could deadlock; "
                        f"limits nest once each, in the order of declaration: {', '.join(order)}"
                    )
                if not outer.has_inner:  # Its call has not been made yet, so its turn is lost if this one has to wait.
                    outer.has_inner = True
                    permit.outer |= outer.outer | outer.costs
            for call in enclosing:
                # Their blocks have closed, and this code would otherwise wait for itself.
                scope.give_up(call, (each for each in call.permits if later.intersection(each.costs)))
        return scope.begin_waiting(lambda: self._limits.request(permit))

    def _waiting(self) -> Span:
        if (tracer := self._run.session.tracer) is None:
            return NO_SPAN
        costs = {f"cost.{name}": cost for name, cost in self._costs.items()}
        return tracer.span(f"wait {', '.join(self._costs)}", **costs)

    def _enter(self, call: Call, permit: Permit) -> Grant:
        if not self._run.scope.end_waiting(call):
            self._seconds_until(None)
        for name in self._costs:
            self._run.session.host.tally.observe(LIMIT_WAIT, (name,), [time.monotonic() - permit.asked_at])
        self._entered.append((call, permit))
        call.enter()
        return Grant(self._limits, permit)

    def _seconds_until(self, start: float | None) -> float:
        """None is the start of a wait that was called off."""
        if start is None:
            raise_if_late()
            raise self._run.called_off()
        return start - time.monotonic()

    def _leave(self, error: BaseException | None) -> Call:
        entry = self._entered[-1]
        if len(self._entered) > 1:  # Calls side by side share this block.
            enclosing = self._run.scope.enclosing()
            entry = next((each for each in self._entered[:] if each[0] in enclosing), entry)
        self._entered.remove(entry)
        call, permit = entry
        call.leave()
        call.own_permit = None
        self.blameless = False
        if error is None:
            permit.answered = True
            if rests := self._run.notes.rests:
                self._run.notes.rests = {name: rest for name, rest in rests.items() if name not in self._costs}
            if not call.has_steps:
                self._run.note_paid()
        else:
            self._report(permit, error)
        return call

    def _report(self, permit: Permit, error: BaseException) -> None:
        """Tell the limits, and the run, what an error that leaves the block says of the provider."""
        run = self._run
        if isinstance(error, BaseExceptionGroup):
            for each in error.exceptions:
                self._report(permit, each)
            return
        if isinstance(error, asyncio.CancelledError) and run.scope.timeout.expired:
            error = TimedOut()
        grade = grading.grade(error)
        pausing = [name for name in self._costs if grade.status in self._declared[name].pause_on]
        if pausing:
            run.notes.pausing = {**run.notes.pausing, grade.status: pausing[0]}
        elif isinstance(error, RetryLater):
            self._limits.hold(permit, min(error.seconds, grading.MAX_RETRY_AFTER))
        elif grade.kind == "throttled":
            self._rest(permit, grade)
            self._limits.report(permit, End("refused", retry_after=grade.retry_after))
        elif grade.kind == "outage":
            self._rest(permit, grade)
            self.blameless = run.notes.blameless = grade.general and self._is_excused(permit)
            run.notes.probed |= permit.probe
            end = End("failed", item=run.claim.message_id, retry_after=grade.retry_after, probe=permit.probe)
            end = end._replace(general=grade.general, spent=grade.spent)
            end = end._replace(first_attempt=run.claim.attempt == 1, backoff=run.policy.backoff)
            text = run.policy.timeout_error if isinstance(error, TimedOut) else describe(error)[:_ERROR_LENGTH]
            self._limits.report(permit, end, text)
        elif grade.status is not None:
            permit.answered = True

    def _is_excused(self, permit: Permit) -> bool:
        """An item is blamed only for failing again after a call has succeeded, or once the patience has run out."""
        is_first = not (permit.not_before or self._run.claim.deferrals)
        is_patient = not permit.past_patience and any(self._declared[name].patience for name in self._costs)
        return is_patient and (is_first or permit.doubted)

    def _rest(self, permit: Permit, grade: grading.Grade) -> None:
        """A run that calls again at once, before the limit has seen enough to hold it, must not spin."""
        notes = self._run.notes
        for name in self._costs:
            count, _ = notes.rests.get(name, (0, 0))
            seconds = min(self._run.policy.backoff, 1) / 2 ** max(3 - count, 0) * random.uniform(0.8, 1.2)
            seconds = min(max(seconds, grade.retry_after or 0), LONG_WAIT)
            if permit.probe and grade.kind == "outage":  # The limit does the waiting from here on.
                seconds = 0
            notes.rests = {**notes.rests, name: (count + 1, time.monotonic() + seconds)}


def _check_cost(cost: float) -> float:
    if isinstance(cost, bool) or not isinstance(cost, int | float) or not 0 <= cost <= _MAX_COST:
        raise Misuse(f"cost must be a number from 0 to {_MAX_COST:,}, not {cost!r:.60}", "cost")
    return cost
