"""Spans for OpenTelemetry. Fanout imports it only in a process that has already set it up."""

import asyncio
import json
import sys
import traceback as tracebacks
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, Self

from fanout_core.model.encoding import describe
from fanout_core.model.errors import Interrupted, Parked
from fanout_core.model.masking import mask
from fanout_core.model.states import Outcome
from fanout_core.model.version import VERSION
from fanout_core.store.run.claims import ClaimedTask, Settlement

if TYPE_CHECKING:
    from opentelemetry.context import Context

# How many of a task's items join its submitter's trace. They share that number out among their subtasks.
ROOM = 100

_VERBS = {"child": "run", "manager": "start", "relister": "list", "on_finish": "on_finish", "on_item": "on_item"}
_FAILURES = (Outcome.FAILED, Outcome.RETRY, Outcome.PROGRESSED, Outcome.PROBED, Outcome.SPLIT)
_NOT_ERRORS = (Interrupted, Parked, asyncio.CancelledError)

_room: ContextVar[int] = ContextVar("fanout_trace_room", default=ROOM)  # For a task that the current code submits.


class Traced(Protocol):
    """What a run's span reads of its claim."""

    actor_name: str
    queue_name: str
    task: ClaimedTask | None
    task_id: int | None
    position: int | None
    key: str | None
    attempt: int
    followers: Sequence[Any]
    settlement: Settlement | None
    error: BaseException | None


class Span:
    """The current span, for the length of a `with` block. This one records nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def set(self, name: str, value: str) -> None:
        """Give it the attribute `fanout.<name>`."""


NO_SPAN = Span()


class Tracer:
    def __init__(self) -> None:
        from opentelemetry import propagate, trace

        self.api = trace
        self.propagate = propagate
        self.spans = trace.get_tracer("fanout", VERSION)

    def span(self, name: str, **attributes: Any) -> Span:
        """A child of the current span."""
        return _Recorded(self, name, attributes)

    def run(self, claim: Traced) -> Span:
        """A run's span: in its submitter's trace if there is room, and otherwise in a new one that links to it."""
        assert claim.task is not None and claim.position is not None
        job, _, role = claim.actor_name.rpartition(".")
        if role not in _VERBS:
            return NO_SPAN
        carrier, room = json.loads(claim.task.trace) if claim.task.trace else ({}, 0)
        context, links = self.propagate.extract(carrier), []
        # `on_item` may run once for each item, so it counts as the last of them.
        place = {"child": claim.position, "on_item": claim.task.listed - 1}.get(role, 0)
        if place >= room:
            if (submission := self.api.get_current_span(context).get_span_context()).is_valid:
                links.append(self.api.Link(submission))
            context, room = self.api.set_span_in_context(self.api.INVALID_SPAN, context), ROOM
        elif role == "child":
            room = max(1, room // max(1, claim.task.listed))
        attributes = {"job": job, "queue": claim.queue_name, "task_id": str(claim.task_id), "attempt": claim.attempt}
        if claim.key is not None:
            attributes["item"] = claim.key
        if claim.followers:
            attributes["batch_size"] = len(claim.followers) + 1
        span = _RunSpan(self, f"{_VERBS[role]} {job}", attributes, kind=self.api.SpanKind.CONSUMER, links=links)
        span.claim, span.room, span.parent = claim, room, context
        return span


class _Recorded(Span):
    def __init__(self, tracer: Tracer, name: str, attributes: dict[str, Any], **options: Any) -> None:
        self._tracer = tracer
        self._name = name
        self._options = options
        options["attributes"] = {f"fanout.{key}": value for key, value in attributes.items()}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._span = self._stack.enter_context(self._tracer.spans.start_as_current_span(self._name, **self._options))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if error is not None and not isinstance(error, _NOT_ERRORS):
                self._fail(error)

    def set(self, name: str, value: str) -> None:
        self._span.set_attribute(f"fanout.{name}", value)

    def _fail(self, error: BaseException) -> None:
        self._span.set_attribute("error.type", type(error).__qualname__)
        self._span.set_status(self._tracer.api.StatusCode.ERROR, describe(error))


class _RunSpan(_Recorded):
    claim: Traced
    room: int
    parent: "Context"

    def __enter__(self) -> Self:
        from opentelemetry import context

        self._stack.callback(_room.reset, _room.set(self.room))
        self._stack.callback(context.detach, context.attach(self.parent))  # It holds the submitter's baggage too.
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if settlement := self.claim.settlement:
                self.set("outcome", settlement.outcome.value)
                if settlement.outcome in _FAILURES and self.claim.error is not None:
                    self._fail(self.claim.error)
                    with suppress(Exception):  # Its own __str__ may raise.
                        self._span.record_exception(self.claim.error, _masked_texts(self.claim.error))


def _masked_texts(error: BaseException) -> dict[str, str]:
    stack = "".join(tracebacks.format_exception(error))
    return {"exception.message": mask(str(error)), "exception.stacktrace": mask(stack)}


@cache
def _mask_spans_of(provider: Any) -> None:
    """The spans of an instrumented HTTP client begin with the request's URL."""
    if not hasattr(provider, "add_span_processor"):
        return
    from opentelemetry.sdk import trace

    class Masking(trace.SpanProcessor):
        def on_start(self, span: trace.Span, parent_context: "Context | None" = None) -> None:
            given = dict(span.attributes or {})
            if (masked := mask(given)) != given:
                span.set_attributes(masked)

        def force_flush(self, timeout_millis: int = 0) -> bool:
            return True  # Or the processors after it would not be flushed.

    provider.add_span_processor(Masking())


def tracer() -> Tracer | None:
    """None unless this process has set a tracer provider."""
    if (provider := _provider()) is None:
        return None
    _mask_spans_of(provider)
    return Tracer()


def submission(job: str) -> Span:
    """The span of a submission, which `current` then stores with the task."""
    if (found := tracer()) is None:
        return NO_SPAN
    return _Recorded(found, f"submit {job}", {"job": job}, kind=found.api.SpanKind.PRODUCER)


def current() -> str | None:
    """The current context, as text for `Tracer.run` to read in another process."""
    carrier: dict[str, str] = {}
    if found := tracer():
        found.propagate.inject(carrier)
    return json.dumps([carrier, _room.get()]) if carrier else None


def annotate(**attributes: str | float | None) -> None:
    """Give the current span each attribute that has a value, as `fanout.<name>`."""
    if _provider() is not None:
        from opentelemetry import trace

        given = {f"fanout.{name}": value for name, value in attributes.items() if value is not None}
        trace.get_current_span().set_attributes(given)


def flush() -> None:
    """Export the spans that have ended."""
    if force_flush := getattr(_provider(), "force_flush", None):
        force_flush()


def _provider() -> object:
    if not sys.modules.get("opentelemetry.trace"):
        return None
    # Other libraries import the API without setting it up.
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider
