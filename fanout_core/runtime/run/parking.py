"""Sleeps and subtasks. Each stores a step and unwinds the handler, which later runs from the top and gets past it."""

import asyncio
import contextvars
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NoReturn

from fanout_core.model.encoding import loads
from fanout_core.model.errors import InvalidInput, Misuse, Parked
from fanout_core.model.parsing import MAX_SECONDS, check_seconds
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import ScopedThreads
from fanout_core.runtime.run.steps import Step, stored_name, used_twice

MAX_DEPTH = 10

_threads = ScopedThreads("fanout-map", 16)  # More would only wait for a connection.


class _SleepsStep(Step):
    _of_handler = False


class Sleep:
    """One use of `ctx.sleep`. Its step holds its end. Each use of a name in one run is another sleep."""

    def __init__(self, run: Run, name: str, seconds: float) -> None:
        _check_place(run, "sleep")
        try:
            self._seconds = check_seconds(seconds, "a sleep's seconds")
        except InvalidInput as error:
            raise Misuse(str(error), "seconds") from None
        self._run, sleeps = run, stored_name(name, "ctx.sleep")
        number = run.uses[sleeps] = run.uses.get(sleeps, 0) + 1
        self._step = _SleepsStep(run, name, ["ctx.sleep", number], None, None)

    def take(self) -> None:
        self._park_until(self._step.take(self._end))

    async def take_async(self) -> None:
        async def end() -> str:
            return self._end()

        self._park_until(await self._step.take_async(end))

    def _end(self) -> str:
        return (self._run.session.now() + timedelta(seconds=self._seconds)).isoformat()

    def _park_until(self, end: str) -> None:
        left = (datetime.fromisoformat(end) - self._run.session.now()).total_seconds()
        if left > 0:
            _park(self._run, None, left)


class Map:
    """One use of `ctx.map`. Its step holds the subtask's id."""

    def __init__(self, run: Run, name: str, job: object, items: Iterable[Any] | None, params: object) -> None:
        _check_place(run, "map")
        self._step = stored_name(name, "ctx.map")
        if run.task.depth >= MAX_DEPTH:
            raise Misuse(
                f"subtasks nest at most {MAX_DEPTH} deep, and {name!r} passes that; does a job map itself for ever?"
            )
        if run.uses.setdefault(self._step, self) is not self:
            raise used_twice(run, f"the map {name!r}", "give each its own name")
        self._run = run
        self._arguments = (job, items, params)
        # As for a step, a run that has raised waits for it, so that subtasks which begin together all exist.
        self._call = run.scope.begin("step")

    def take(self) -> Any:
        return self._ended_or_park(*self._open())

    async def take_async(self) -> Any:
        opened = _threads.submit(contextvars.copy_context().run, self._open)
        return self._ended_or_park(*await asyncio.shield(asyncio.wrap_future(opened)))

    def _open(self) -> tuple[int, Any]:
        run = self._run
        run.scope.timeout.pause(1)
        try:
            stored = run.session.steps.load(run.claim, self._step, None).result().value
            subtask = earlier = None if stored is None else int(loads(stored))
            if subtask is None or run.job.tasks.predates_retry(run, subtask):
                run.claim.steps_stored.add(self._step)
                subtask = run.job.tasks.submit(run, self._step, *self._arguments, earlier)
            return subtask, run.job.tasks.ended(run, subtask) if subtask == earlier else None
        except Exception:
            del run.uses[self._step]  # It may be tried again.
            raise
        finally:
            run.scope.timeout.pause(-1)
            run.scope.end(self._call)

    def _ended_or_park(self, subtask: int, ended: Any) -> Any:
        return ended or _park(self._run, str(subtask), MAX_SECONDS)


def _check_place(run: Run, what: str) -> None:
    if run.job.batch or not run.claim.counts_in_cap:
        where = "a batch's handler" if run.claim.counts_in_cap else "on_finish or on_pause"
        raise Misuse(f"ctx.{what} cannot be used in {where}; use it in a job that takes one item at a time")
    if run.notes.lacks_answer:
        raise Parked
    for call in run.scope.enclosing():
        if call.kind == "step" or call.own_permit:
            inside = "a step's function" if call.kind == "step" else "a limit's block"
            raise Misuse(f"ctx.{what} cannot be used inside {inside}, which would run again; move it after that")


def _park(run: Run, subtask: str | None, delay: float) -> NoReturn:
    if run.notes.spent_outside_steps and not run.notes.parked:
        text = "this run has spent outside a step, and will again when it starts from the top; move that into a step"
        run.session.log(run.claim, text, {}, "warning")
    run.notes.parked = run.notes.parked or (subtask, delay)
    raise Parked
