"""Handing a task's outcomes to its job's `on_item`, each in a transaction that also marks it as taken."""

import time
from dataclasses import replace
from functools import partial

import structlog

from fanout_core.model import grading
from fanout_core.model.encoding import describe
from fanout_core.model.errors import DatabaseUnavailable, Interrupted, TimedOut
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.run.run import Run
from fanout_core.store.connection.database import patiently
from fanout_core.store.run import outbox

_TURN = 1.0  # Seconds after which a run ends, to give other tasks their turn. Its message comes back.
_LOST_CONNECTIONS = 10  # These are the database's fault, unless one outcome meets so many.

log = structlog.get_logger(__name__)


def policy_for(job: Policy) -> Policy:
    """A call that begins at the end of a turn still has the job's whole timeout."""
    return replace(job, control=True, timeout=job.timeout + _TURN)


def hand_over(run: Run) -> None:
    until = time.monotonic() + _TURN
    try:
        with outbox.taker(run.session.engine()) as taker:
            while entries := outbox.due(run.session.db, run.task.id):
                for entry in entries:
                    if time.monotonic() > until or not _take(run, taker, entry):
                        return
    except Exception as error:  # The hook's own errors do not get here, and no item is blamed for the database's.
        if not isinstance(error, DatabaseUnavailable):
            log.exception("on_item_interrupted")
        time.sleep(_TURN)
        raise Interrupted from None


def _take(run: Run, taker: outbox.Taker, entry: outbox.Entry) -> bool:
    """Returns false if the hook failed, which changes what is due."""
    assert run.job.on_item is not None
    try:
        taker.take(run.task.id, entry, partial(run.call, run.job.on_item))
    except BaseException as raised:
        policy, error = run.job.policy, run.fatal or raised  # A provider's call unwinds the hook with Interrupted.
        text = policy.timeout_error if isinstance(error, TimedOut) else describe(error)
        if getattr(error, "connection_invalidated", False):
            policy = replace(policy, retries=max(policy.retries, _LOST_CONNECTIONS))
        elif grading.grade(error, run.job.permanent).kind == "permanent":
            policy = replace(policy, retries=0)
        delay = policy.after_error(entry.failures + 1)[1]
        (log.error if delay is None else log.warning)(
            "on_item_failed", item=entry.record.key, error=text, retry_in=delay, exc_info=delay is None and error
        )
        patiently(lambda: outbox.fail(run.session.db, run.task.id, entry, text, delay))
        return False
    return True
