"""The three Dramatiq actors of each job: its manager, its child and its on_finish."""

import math
from collections.abc import Callable
from dataclasses import replace

import dramatiq

from fanout_core.actors import child, finisher, grading, manager
from fanout_core.actors.run import Run
from fanout_core.api import Fanout
from fanout_core.api.job import Definition
from fanout_core.broker.claim import current_claim
from fanout_core.broker.policy import OPTION, Policy


def install(app: Fanout) -> None:
    """Declare on the app's broker the actors that its jobs still lack."""
    for job in (each.definition for each in app.jobs.values()):
        if f"{job.name}.child" not in app.broker.actors:
            _declare(app, job, "manager", job.manager_policy, manager.manage)
            _declare(app, job, "child", job.policy, child.process)
            _declare(app, job, "on_finish", replace(job.policy, control=True), finisher.finish)


def _declare(app: Fanout, job: Definition, role: str, policy: Policy, body: Callable[[Run], None]) -> None:
    def actor(task_id: int, position: int) -> None:
        claim, session = current_claim.get(), app.broker.session
        if claim is None or claim.task is None or session is None:
            return  # A copy of a task's message carries no claim on the item, so it does nothing.
        run = Run(app, job, policy, session, claim, claim.task)
        try:
            body(run)
        except BaseException as error:
            grading.conclude(claim, policy, job.permanent, error)
        finally:
            run.close()

    # Retries and timeouts are settled with the outcome, so Dramatiq's own are switched off.
    options = {OPTION: policy, "max_retries": 0, "time_limit": math.inf}
    dramatiq.actor(actor, actor_name=f"{job.name}.{role}", queue_name=job.queue, broker=app.broker, **options)
