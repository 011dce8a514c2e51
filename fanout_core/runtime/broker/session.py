"""All that runs beside one Dramatiq Worker: the threads that talk to the database for its runs."""

import asyncio
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import structlog
from dramatiq import Worker

from fanout_core.model.catalog import Catalog
from fanout_core.model.encoding import dumps
from fanout_core.model.states import Outcome
from fanout_core.runtime.broker.capacity import Capacity
from fanout_core.runtime.broker.consumer import WorkQueue
from fanout_core.runtime.broker.dispatcher import Dispatcher
from fanout_core.runtime.broker.extra_runs import ExtraRuns
from fanout_core.runtime.broker.step_client import StepClient
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.limits.client import LimitClient
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.shared_state import Host
from fanout_core.store.connection import listener
from fanout_core.store.connection.database import Database, patiently
from fanout_core.store.run import outbox
from fanout_core.store.run.claims import LogLine
from fanout_core.store.task import uploads
from fanout_core.telemetry import traces

if TYPE_CHECKING:
    from sqlalchemy import Engine

_FLUSH_SECONDS = 5.0  # How long a stopped Worker waits for its last outcomes to be written.

# A handler's fields must not pass for these in the worker's log.
_RESERVED = {"event", "level", "logger", "timestamp", "exc_info", "exception", "actor", "task_id", "item", "attempt"}

log = structlog.get_logger(__name__)
handler_log = structlog.get_logger("fanout_core.handler")


class Session:
    tracer: traces.Tracer | None = None

    def __init__(
        self,
        db: Database,
        host: Host,
        queues: list[str],
        policies: Mapping[str, Policy],
        catalog: Catalog,
        worker: Worker,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.db = db
        self.host = host
        self.worker = worker
        self.flush_seconds = _FLUSH_SECONDS
        self.loop = loop
        self.tracer = traces.tracer()
        self._stack = ExitStack()
        own = db.with_pool(1)
        self._stack.callback(own.close)
        self.stopping = threading.Event()
        capacity = Capacity(worker.worker_threads, catalog.cap)
        self.dispatcher = Dispatcher(own, host, queues, policies, capacity, self._deliver)
        self.work_queue = WorkQueue(self.dispatcher.active_claims)
        self.extra_runs = ExtraRuns(worker, self.dispatcher, self.work_queue, loop)
        self.limits = LimitClient(db, host, catalog.limits, self.dispatcher.set_waiters)
        self.steps = StepClient(db)
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()

    def start(self) -> None:
        for part in (self.limits, self.steps, self.dispatcher):
            thread = threading.Thread(target=part.run, name=f"fanout-{type(part).__name__.lower()}", daemon=True)
            thread.start()
            self._stack.callback(self._join, thread)
            self._stack.callback(part.close)
        notifications = listener.Listener(self.db, listener.WORK, listener.STOP, listener.LIMIT)
        self._stack.callback(notifications.close)
        self._stack.enter_context(notifications.subscribed(listener.WORK, None, self.dispatcher.wake))
        self._stack.enter_context(notifications.subscribed(listener.STOP, None, self.dispatcher.recheck))
        self._stack.enter_context(notifications.subscribed(listener.LIMIT, None, self.limits.wake))

    def log(self, claim: Claim, text: str, fields: dict[str, Any], level: str = "info") -> None:
        """Write a handler's line to its task's events and to the worker's log."""
        assert claim.task_id is not None
        event = {"level": level, "type": "log", "message": text, "actor": claim.actor_name}
        event_json = dumps(event | {"key": claim.key, "attempt": claim.attempt, "fields": fields})
        self.dispatcher.log(LogLine(claim.task_id, claim.message_id, claim.token, event_json))
        shown = {f"field_{name}" if name in _RESERVED else name: value for name, value in fields.items()}
        structlog.get_context(bound := handler_log.bind()).update(shown | claim.log_fields())
        getattr(bound, level)(text)

    def now(self) -> datetime:
        """What sleeps are measured by."""
        return datetime.now(UTC)

    def report_spending(self, claim: Claim) -> None:
        self.dispatcher.report_spending(claim)

    def may_read(self, task_id: int, upload_id: str) -> bool:
        return patiently(lambda: uploads.may_read(self.db, task_id, upload_id))

    def engine(self) -> "Engine":
        """The connections that `on_item` writes on."""
        with self._engine_lock:
            if self._engine is None:
                self._engine = outbox.create_engine(self.db)
                self._stack.callback(self._engine.dispose)
            return self._engine

    def drain(self) -> None:
        """Claim nothing more, and hand back what has not started or is waiting for a limit."""
        self.host.shared.drain()
        self.stopping.set()
        self.dispatcher.wake()

    def close(self) -> None:
        self._stack.close()

    def _join(self, thread: threading.Thread) -> None:
        thread.join(self.flush_seconds)

    def _deliver(self, claim: Claim) -> None:
        try:
            claim.timeout = (claim.options.get("time_limit") or 0) / 1000
        except Exception:
            log.exception("message_undecodable", message_id=claim.message_id)
            self.dispatcher.active_claims.withdraw(claim, Outcome.FAILED)
        else:
            (self.extra_runs if claim.extra else self.work_queue).put(claim)
