"""The Dramatiq actors of each job: manager, relister (for `Task.add`), child, wake and its hooks."""

import inspect
import math
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import replace
from operator import attrgetter

import dramatiq

from fanout_core.model.states import Outcome
from fanout_core.runtime.actors import batch, child, finisher, manager, on_item
from fanout_core.runtime.broker.broker import FanoutBroker
from fanout_core.runtime.claim import current_claim
from fanout_core.runtime.policy import COROUTINE_OPTION, OPTION, Policy
from fanout_core.runtime.run.definition import Definition
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import ScopedThreads
from fanout_core.telemetry import sources


class _JobActor(dramatiq.Actor[..., None]):
    """Calls its function directly. An Actor times and logs each call, which Fanout does a set at a time."""

    __call__ = property(attrgetter("fn"))


def declare(broker: FanoutBroker, job: Definition) -> None:
    broker.shared_loop.executor = ScopedThreads
    sources.keep_all()
    # A script that one interpreter runs again, as `%run` does, passes no import.
    if (code := getattr(job.handler, "__code__", None)) and job.handler.__module__ == "__main__":
        sources.keep(code.co_filename)
    _declare(broker, job, "manager", job.manager_policy, manager.manage)
    _declare(broker, job, "relister", job.manager_policy, manager.list_again)
    _declare(broker, job, "child", job.policy, batch.process if job.batch else child.process)
    # Settling its message is what wakes a subtask's parent.
    _declare(broker, job, "wake", replace(job.policy, control=True), lambda run: None)
    _declare(broker, job, "on_finish", replace(job.policy, control=True), finisher.finish)
    _declare(broker, job, "on_pause", replace(job.policy, control=True), finisher.tell_of_pause)


def declare_on_item(broker: FanoutBroker, job: Definition) -> None:
    """Only a worker that has the hook claims its messages, so none is lost while a deploy adds it."""
    _declare(broker, job, "on_item", on_item.policy_for(job.policy), on_item.hand_over)


def declare_collector(broker: FanoutBroker, job: Definition, take_turn: Callable[[Run], None]) -> None:
    """Its timeout is for moving a provider's largest batch over a slow line."""
    _declare(broker, job, "collector", replace(job.policy, control=True, timeout=3600), take_turn)


def forget(broker: FanoutBroker, job_name: str) -> None:
    """Remove a job's actors, so that it can be declared again."""
    for name in [name for name in broker.actors if name.startswith(f"{job_name}.")]:
        del broker.actors[name]


def _declare(
    broker: FanoutBroker, job: Definition, role: str, policy: Policy, body: Callable[[Run], str | None]
) -> None:
    def begin() -> Run | None:
        claim, session = current_claim.get(), broker.session
        if claim is None or claim.task is None or session is None:
            return None  # A copy of a task's message carries no claim on the item, so it does nothing.
        if claim.key is None and not policy.control:
            claim.conclude(Outcome.DROPPED)
            return None
        return Run(job, policy, session, claim, claim.task)

    def actor(task_id: int, position: int) -> None:
        if run := begin():
            # Context variables that the user's code sets end with its run.
            copy_context().run(run.execute, body)

    async def on_the_loop() -> None:
        if run := begin():
            await run.execute_async(batch.process_async if job.batch else child.process_async)

    # Retries and timeouts are settled with the outcome, so Dramatiq's own are switched off.
    options = {OPTION: policy, "max_retries": 0, "time_limit": math.inf}
    if role == "child" and inspect.iscoroutinefunction(job.handler):
        options[COROUTINE_OPTION] = on_the_loop
    _JobActor(actor, actor_name=f"{job.name}.{role}", queue_name=job.queue, broker=broker, priority=0, options=options)
