"""Masking every log line before a handler or a renderer sees it, whoever logs it and however logging is set up."""

import logging
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from structlog.typing import EventDict, WrappedLogger

from fanout_core.model.masking import mask


class Masked(Exception):
    """Replaces a log record's exception if its traceback shows a credential. Its text is that traceback, masked."""


@cache
def mask_records() -> None:
    """From now on, for all of `logging`. A filter would see only the lines of one logger or one handler."""
    logging.setLogRecordFactory(partial(_masked_record, logging.getLogRecordFactory()))


def log_threads_errors() -> None:
    """Python would print the error that ends a thread, unmasked."""
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _log_threads_error


def mask_event(_logger: WrappedLogger, _method: str, event: EventDict) -> Any:
    """A structlog processor, for the place before the renderer."""
    if not isinstance(event, dict):  # The app's processors have rendered it already.
        return mask(event)
    kept = {name: event[name] for name in ("exc_info", "_record", "_from_structlog") if name in event}
    try:
        masked: EventDict = mask({name: value for name, value in event.items() if name not in kept})
    except Exception:  # A value holds itself, or its repr raises.
        masked = {
            name: mask(value) if isinstance(value, str) else type(value).__name__ for name, value in event.items()
        }
    if kept.get("exc_info") and (text := _masked_traceback(kept["exc_info"])):
        kept |= {"exc_info": None, "exception": text}
    return {**masked, **kept}


def _masked_record(make: Callable[..., logging.LogRecord], *arguments: Any, **named: Any) -> logging.LogRecord:
    record = make(*arguments, **named)
    with suppress(Exception):  # A line that cannot be formatted is for its handler to report.
        if record.exc_info and (text := _masked_traceback(record.exc_info)):
            record.exc_info = (Masked, Masked(text), None)
        if isinstance(record.args, tuple):  # Some formatters take the arguments apart, so they stay if they can.
            record.args = tuple(mask(each) if isinstance(each, str) else each for each in record.args)
        if isinstance(record.msg, dict) and not record.args:
            record.msg = mask_event(None, "", record.msg)
        elif (masked := mask(line := record.getMessage())) != line:
            record.msg, record.args = masked, ()
    return record


def _masked_traceback(exc_info: Any) -> str | None:
    """None if it shows no credential."""
    if isinstance(exc_info, tuple):
        exc_info = exc_info[1]
    text = (
        "".join(traceback.format_exception(exc_info)) if isinstance(exc_info, BaseException) else traceback.format_exc()
    )
    return None if (masked := mask(text)) == text else masked.rstrip()


def _log_threads_error(ended: threading.ExceptHookArgs) -> None:
    if not isinstance(ended.exc_value, SystemExit):
        name = ended.thread and ended.thread.name
        logging.getLogger("threading").error("Exception in thread %s", name, exc_info=ended.exc_value)
