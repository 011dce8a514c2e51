"""From the exception that ended a run to its outcome."""

import asyncio
from collections.abc import Mapping

import structlog

from fanout_core.model import grading
from fanout_core.model.encoding import describe, storable
from fanout_core.model.errors import (
    Interrupted,
    InvalidParams,
    MissingParam,
    Misuse,
    Parked,
    PauseTask,
    PermanentError,
    RetryLater,
    TimedOut,
)
from fanout_core.model.parsing import MAX_SECONDS
from fanout_core.model.states import Outcome
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.run.tracebacks import with_traceback
from fanout_core.store.run.claims import MANAGER, ON_FINISH, ON_ITEM, ON_PAUSE

MAX_DEFERRALS = 100
_SUBJECTS: dict[int | None, str] = {
    MANAGER: "manager",
    ON_FINISH: "on_finish",
    ON_ITEM: "on_item",
    ON_PAUSE: "on_pause",
}

log = structlog.get_logger(__name__)


class Notes:
    """What a run's limits, sleeps and subtasks have seen that bears on its outcome."""

    replayed: str | None = None  # The latest of its steps whose value was stored or cached already.
    progressed = False  # It got further with its providers' calls than any run before it.
    spent_outside_steps = False
    probed = False  # One of its calls probed an outage, and failed.
    blameless = False  # The latest outage error that left a block was no fault of its item.
    rests: Mapping[str, tuple[int, float]] = {}  # By limit, its calls that failed in a row, and when the next may go.
    # The subtask that it waits for, if any, or "economy", and the delay.
    parked: tuple[str | None, float] | None = None
    # A call has unwound to wait for a batch, so what the handler does next may be built on a hole.
    lacks_answer = False
    pausing: Mapping[int | None, str] = {}  # The limit whose `pause_on` has each status.


def record_error(
    claim: Claim,
    policy: Policy,
    permanent: tuple[type[BaseException], ...],
    error: BaseException,
    expired: bool,
    notes: Notes,
    shared: bool = False,
) -> None:
    """Conclude the claim. `expired` says that the run has passed its timeout, and `shared` that a batch raised."""
    claim.error = error
    # asyncio.TaskGroup wraps whatever its first failing task raised.
    while isinstance(error, BaseExceptionGroup) and not isinstance(error, permanent):
        error = error.exceptions[0]
    if expired and isinstance(error, asyncio.CancelledError | Interrupted):
        claim.error = error = TimedOut().with_traceback(error.__traceback__)
    if isinstance(error, Parked) and notes.parked:
        claim.error = None
        return claim.conclude(Outcome.PARKED, *notes.parked)
    if isinstance(error, Interrupted) or (claim.cancelled and isinstance(error, asyncio.CancelledError)):
        return claim.conclude(Outcome.RELEASED)

    subject, grade = _SUBJECTS.get(claim.position, "item"), grading.grade(claim.error, permanent)
    text = policy.timeout_error if isinstance(error, TimedOut) else describe(error)
    may_defer = claim.deferrals < MAX_DEFERRALS
    if isinstance(error, PauseTask):
        _pause(claim, storable(str(error)))
    elif grade.status in notes.pausing and not isinstance(error, PermanentError):
        _pause(claim, f"a call in the limit {notes.pausing[grade.status]} got HTTP {grade.status}: {text}")
    elif isinstance(error, RetryLater) and may_defer:
        claim.conclude(Outcome.DEFERRED, storable(str(error)), min(error.seconds, MAX_SECONDS))
        log.debug(f"{subject}_deferred", retry_in=error.seconds)
    elif grade.kind == "throttled" and may_defer and policy.retries:
        wait = max(grade.retry_after or 0, policy.after_refusal(claim.deferrals))
        claim.conclude(Outcome.DEFERRED, text, wait)
        log.debug(f"{subject}_deferred", error=text, retry_in=round(wait, 3))
    elif grade.general and grade.kind == "outage" and notes.blameless and policy.retries:
        # Only the first time counts as a deferral, since an outage may take hundreds of probes.
        wait = max(grade.retry_after or 0, policy.after_refusal(0))
        claim.conclude(Outcome.RELEASED if claim.deferrals else Outcome.DEFERRED, text, wait)
        log.debug(f"{subject}_deferred", error=text, retry_in=round(wait, 3))
    else:
        outcome, delay = policy.after_error(claim.attempt)
        if notes.progressed and policy.retries:
            outcome, delay = Outcome.PROGRESSED, policy.after_error(1)[1]
        elif notes.probed and outcome is Outcome.RETRY:
            outcome = Outcome.PROBED
        if isinstance(error, RetryLater):
            outcome, text = Outcome.FAILED, f"it raised RetryLater more than {MAX_DEFERRALS} times"
        # A PermanentError is the handler's own word; anything else may be a bug, which needs its traceback.
        trace = None if isinstance(error, PermanentError) else error
        for_good = outcome is Outcome.FAILED or grade.kind == "permanent"
        # Any one of a batch's items may be at fault, unless it was the handler that misused Fanout.
        if for_good and shared and not isinstance(error, Misuse | InvalidParams | MissingParam):
            claim.conclude(Outcome.SPLIT)
            log.warning("batch_split", error=text, size=len(claim.followers) + 1)
        elif for_good:
            if notes.replayed and trace and grading.may_be_bad_value(error):
                text += f" (the step {notes.replayed!r} was replayed; if its value is bad, retry with it in `refresh`)"
            _fail(claim, subject, text, trace)
        else:
            delay = delay if grade.retry_after is None else grade.retry_after
            claim.conclude(outcome, with_traceback(text, claim.error), delay)
            log.warning(f"{subject}_retrying", error=text, retry_in=round(delay or 0, 3))


def _pause(claim: Claim, reason: str) -> None:
    if claim.position == ON_FINISH:  # Nothing would hold it back, so it would run again at once, for ever.
        _fail(claim, "on_finish", f"on_finish cannot pause a closed task: {reason}", None)
    elif claim.position == ON_PAUSE:
        _fail(claim, "on_pause", f"on_pause cannot pause its task: {reason}", None)
    else:
        claim.conclude(Outcome.PAUSED, reason)
        log.warning("task_paused", reason=reason)


def _fail(claim: Claim, subject: str, text: str, trace: BaseException | None) -> None:
    assert claim.error is not None
    claim.conclude(Outcome.FAILED, with_traceback(text, claim.error))
    claim.failed = True
    log.error(f"{subject}_failed", error=text, exc_info=trace)
