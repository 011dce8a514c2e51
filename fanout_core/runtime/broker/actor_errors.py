"""The errors of ordinary actors, which Dramatiq logs and stores by itself: one line for each, and no credential."""

import logging
from dataclasses import replace
from typing import Any

import structlog
from dramatiq import Message

from fanout_core.model.encoding import describe
from fanout_core.model.masking import mask
from fanout_core.runtime.claim import Claim, current_claim

log = structlog.get_logger(__name__)


def take_over_logging() -> None:
    """Dramatiq logs a traceback and the message's arguments before it knows whether a retry follows."""
    logging.getLogger("dramatiq.worker.WorkerThread").addFilter(_leave_to_the_end)


def log_end(claim: Claim) -> None:
    """Log the error that Dramatiq would have."""
    error, claim.unlogged = claim.unlogged, None
    assert error is not None
    if claim.settlement and claim.settlement.delay is not None:
        log.warning("message_retrying", error=describe(error), retry_in=claim.settlement.delay)
    else:
        log.error("message_failed", error=describe(error), exc_info=error)


def masked(message: Message[Any]) -> Message[Any]:
    """Mask what Dramatiq's middleware writes of an error: in a message's options, and in a callback's arguments.

    A sender's own arguments stay as they are, since the actor needs them.
    """
    claim = current_claim.get()
    if claim is None or claim._exception is None:
        return message
    own = message.message_id == claim.message_id
    arguments = message.args if own else tuple(map(_masked_argument, message.args))
    return replace(
        claim._message if isinstance(message, Claim) else message,
        args=arguments,
        options=_masked_options(message.options),
    )


def _masked_argument(argument: Any) -> object:
    match argument:
        case {"message_id": _, "options": dict(options)}:
            return {**argument, "options": _masked_options(options)}
        case {"type": str(), "message": str(text)}:
            return {**argument, "message": mask(text)}
    return argument


def _masked_options(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"traceback": mask(options["traceback"])} if "traceback" in options else options


def _leave_to_the_end(record: logging.LogRecord) -> bool:
    claim = current_claim.get()
    if claim is None or claim.task_id is not None or claim._exception is None or not record.exc_info:
        return True
    claim.unlogged = claim._exception
    return False
