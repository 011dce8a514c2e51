"""One stream of structured logs on standard error, other libraries' included, unless the app has its own set-up."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from fanout_core.model.encoding import storable
from fanout_core.model.settings import Settings
from fanout_core.telemetry.masked_logs import log_threads_errors, mask_event, mask_records


class Subject(Protocol):
    def log_fields(self) -> Mapping[str, Any]: ...


# What the current thread is running. Its fields are built only when a line is logged, which most items never cause.
subject: ContextVar[Subject | None] = ContextVar("fanout_log_subject", default=None)

_LEVELS = logging.getLevelNamesMapping()
_TRACEBACK_BYTES = 20_000  # An exception's text can be a whole document, or not be valid UTF-8.

# At INFO these log each request, retry, migration step or thread start.
_CHATTY = (
    *("httpx", "httpcore", "httpx2", "httpcore2", "azure.core.pipeline.policies.http_logging_policy"),
    *("openai._base_client", "anthropic._base_client", "google_genai.models", "LiteLLM"),
    *("alembic", "dramatiq.middleware.asyncio", "dramatiq.middleware.retries", "dramatiq.worker.Worker"),
)


class _CurrentStderr(logging.Handler):
    """A progress bar replaces sys.stderr while it runs, so that lines print above it."""

    def handle(self, record: logging.LogRecord) -> bool:
        """Before Python 3.13, the inherited method keeps the lock for ever if a timeout lands as it takes it."""
        assert self.lock is not None
        if wanted := bool(self.filter(record)):
            with self.lock:
                self.emit(record)
        return wanted

    def emit(self, record: logging.LogRecord) -> None:
        # Two handlers that overlap in `redirect_stderr` leave it pointing at a file that one of them has closed.
        stream = (sys.__stderr__ if getattr(sys.stderr, "closed", False) else None) or sys.stderr
        try:
            # One write, so that the lines of several processes do not interleave.
            stream.write(self.format(record) + "\n")
            stream.flush()
        except Exception:
            with suppress(Exception):  # It writes to sys.stderr too, and raising here would end the calling thread.
                self.handleError(record)


def configure(settings: Settings) -> None:
    """Set up what the app has not, once it has been imported: JSON lines, or readable ones on a terminal."""
    level = _LEVELS[settings.log_level.upper()]
    root = logging.getLogger()
    if not logging.getLogger("fanout_core").level:
        logging.getLogger("fanout_core").setLevel(level)
    _tame_libraries(level)
    log_threads_errors()
    if structlog.is_configured():
        _join_apps_structlog(keep_to_level=True)
    if not all(map(_is_default, root.handlers)):
        return default_to_stdlib()

    terminal = sys.stderr.isatty()
    readable = settings.log_format == "console" or (settings.log_format == "auto" and terminal)
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        _add_subject,
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper("%H:%M:%S" if readable else "iso", utc=not readable),
        *_TRACEBACKS,
    ]
    if root.level == logging.WARNING:  # Its default.
        root.setLevel(level)
    if not structlog.is_configured():
        structlog.configure(
            processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
            logger_factory=structlog.stdlib.LoggerFactory(),
            wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG if root.level < level else level),
        )
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=structlog.dev.plain_traceback)
        if readable
        else structlog.processors.JSONRenderer(skipkeys=True)
    )
    handler = _CurrentStderr()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=[*shared, mask_event]))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)


def default_to_stdlib() -> None:
    """In a program that has not set structlog up, log through `logging`.

    structlog's own default prints each traceback with its local variables, which is slow and can show keys.
    """
    _tame_libraries(logging.WARNING)
    if structlog.is_configured():
        _join_apps_structlog(keep_to_level=False)
    else:
        renderer = structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)
        context: list[Processor] = [structlog.contextvars.merge_contextvars, _add_subject]
        structlog.configure(
            processors=[structlog.stdlib.filter_by_level, *context, *_TRACEBACKS, mask_event, renderer],
            logger_factory=structlog.stdlib.LoggerFactory(),
        )


@contextmanager
def stdlib_meanwhile() -> Iterator[None]:
    """`default_to_stdlib` for the length of the block, after which the program has its own defaults back."""
    borrowed = not structlog.is_configured()
    default_to_stdlib()
    processors = structlog.get_config()["processors"]
    try:
        yield
    finally:
        if borrowed and structlog.get_config()["processors"] is processors:
            structlog.reset_defaults()


def warn_of_cut_runs(count: int) -> None:
    detail = "they were cut off unfinished, so they run again and repeat whatever no step has stored"
    structlog.get_logger(__name__).warning("runs_cut", runs=count, detail=detail)


def _tame_libraries(level: int) -> None:
    """Their lines are masked, and the chatty ones keep to warnings unless the app has given them a level."""
    mask_records()
    for logger in map(logging.getLogger, _CHATTY):
        if not logger.level:
            logger.setLevel(max(level, logging.WARNING))


def _is_default(handler: logging.Handler) -> bool:
    """Whether it shows no choice of the app's. Any library's call of `logging.warning` leaves such a handler."""
    return isinstance(handler, logging.NullHandler) or (
        type(handler) is logging.StreamHandler
        and handler.stream is sys.stderr
        and type(handler.formatter) is logging.Formatter
        and handler.formatter._fmt == logging.BASIC_FORMAT
        and not (handler.filters or handler.level)
    )


def _join_apps_structlog(*, keep_to_level: bool) -> None:
    """Fanout's processors go first, so that the app's see all that they add. Masking goes just before its renderer."""
    processors = structlog.get_config()["processors"]
    if _add_subject not in processors:
        first: list[Processor] = [partial(_prepare_own_line, keep_to_level), _add_subject]
        structlog.configure(processors=[*first, *processors[:-1], mask_event, *processors[-1:]])


def _prepare_own_line(keep_to_level: bool, logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    """Fanout's own lines keep to its level, and their tracebacks are text, whatever the app's renderer would show."""
    frame = sys._getframe(1)
    while (module := str(frame.f_globals.get("__name__"))).startswith("structlog.") and frame.f_back:
        frame = frame.f_back
    if not module.startswith("fanout_core."):
        return event
    if keep_to_level and _LEVELS.get(method.upper(), logging.ERROR) < logging.getLogger(module).getEffectiveLevel():
        raise structlog.DropEvent
    return _shorten_traceback(logger, method, structlog.processors.format_exc_info(logger, method, event))


def _shorten_traceback(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    if isinstance(event.get("exception"), str):
        event["exception"] = storable(event["exception"], _TRACEBACK_BYTES)
    return event


def _add_subject(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    running = subject.get()
    return event if running is None else {**running.log_fields(), **event}


# Never a renderer that shows local variables, which may hold keys.
_TRACEBACKS: list[Processor] = [structlog.processors.format_exc_info, _shorten_traceback]
