"""dramatiq-pg's broker on its table, with Fanout's consumer.

The rest of dramatiq-pg 0.12 is replaced, because it:

- holds a session lock for each message, which exhausts lock memory under a backlog and breaks behind a pooler.
  Fanout holds claims in rows, under a lease.
- uses four connections for each queue, from a pool that raises. Fanout uses at most five for a process.
- sleeps when its prefetch is full, and looks for crashed messages only when idle.
- enqueues retries from middleware, whose errors are swallowed. Fanout writes a retry with its acknowledgement.
- upserts a repeated id, so that a finished message runs again.
- keeps delayed messages in one worker's memory. Fanout keeps the due time in the row.
- stores `mtime` as UTC wall time, which is wrong in other zones.
"""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import dramatiq
from dramatiq import Message, Middleware, Worker, middleware
from dramatiq.results import Results
from dramatiq_pg import PostgresBroker

from fanout_core.model.catalog import Catalog
from fanout_core.model.errors import FanoutError, InvalidInput
from fanout_core.model.settings import Settings
from fanout_core.model.states import Outcome
from fanout_core.runtime.broker import actor_errors, declaring, storable
from fanout_core.runtime.broker.consumer import Consumer
from fanout_core.runtime.broker.django_connections import DjangoConnections
from fanout_core.runtime.broker.event_loop import SharedLoop
from fanout_core.runtime.broker.lease import Lease, new_id
from fanout_core.runtime.broker.results import RowResults
from fanout_core.runtime.broker.session import Session
from fanout_core.runtime.broker.signals import DirectSignals
from fanout_core.runtime.broker.task_worker import TaskWorker
from fanout_core.runtime.claim import current_claim
from fanout_core.runtime.policy import COROUTINE_OPTION, OPTION, Policy, policy_of
from fanout_core.runtime.shared_state import Host, SharedState
from fanout_core.store.connection.caller_transaction import CallerConnection, CallerTransaction
from fanout_core.store.connection.database import Database, patiently
from fanout_core.store.migration import schema
from fanout_core.store.operation.workers import WorkerInfo
from fanout_core.store.run import messages
from fanout_core.telemetry import logs
from fanout_core.telemetry.tally import Tally

_ENQUEUE_BATCH = 1000


class FanoutBroker(DirectSignals, PostgresBroker):  # type: ignore[misc]
    """A Dramatiq broker whose queues have caps across all pods, and whose delays live in the database."""

    def __init__(self, db: Database, catalog: Catalog, settings: Callable[[], Settings]) -> None:
        self._db = db
        self.catalog = catalog
        self._settings = settings
        self.host: Host | None = None  # Set in a supervised process.
        self.session: Session | None = None
        # Dramatiq's defaults, less Prometheus: the supervisor serves the metrics.
        kinds = [_Retries if kind is middleware.Retries else kind for kind in middleware.default_middleware]
        defaults = [kind() for kind in kinds if kind is not middleware.Prometheus]
        self.shared_loop = SharedLoop()  # type: ignore[no-untyped-call]
        self._results = Results(backend=RowResults(db))
        self.idle_for_jobs = [self._results, *defaults]
        extras = [self.shared_loop, self._results, DjangoConnections(), _Sessions()]
        # Given a pool, the base class connects to nothing. No method that would use it is left.
        PostgresBroker.__init__(self, pool=db, results=False, middleware=[*defaults, *extras])

    def add_middleware(self, middleware: Middleware, *, before: Any = None, after: Any = None) -> None:
        """Dramatiq's guides have a program add Results and AsyncIO, which this broker has already."""
        if type(middleware) is dramatiq.middleware.AsyncIO:
            return
        if isinstance(middleware, Results):
            middleware.backend = middleware.backend or RowResults(self._db)
            self.middleware[:] = [each for each in self.middleware if each is not self._results]
        super().add_middleware(middleware, before=before, after=after)  # type: ignore[no-untyped-call]

    def declare_queue(self, queue_name: str) -> None:
        """Due times are in the row, so a queue has no twin for delayed messages."""
        if queue_name not in self.queues:
            self.emit_before("declare_queue", queue_name)
            self.queues[queue_name] = True
            self.emit_after("declare_queue", queue_name)

    def enqueue(
        self, message: Message[Any], *, delay: int | None = None, connection: "CallerConnection | None" = None
    ) -> Message[Any]:
        """Enqueue a message, due in `delay` milliseconds. An id that is already stored is ignored."""
        claim = current_claim.get()
        if claim is None or claim.message_id != message.message_id:
            self.enqueue_many([message], delay=delay, connection=connection)
        elif claim.task_id is None:
            # The Retries middleware's errors are swallowed, so its retry is written with the acknowledgement instead.
            self.emit_before("enqueue", message, delay)
            try:
                claim.conclude(Outcome.RETRY, storable.message_text(message), storable.delay_seconds(delay))
            except InvalidInput:
                claim.failed = True  # Or it would pass for a success.
                raise
            self.emit_after("enqueue", message, delay)
        return message

    def enqueue_many(
        self, batch: Iterable[Message[Any]], *, delay: int | None = None, connection: "CallerConnection | None" = None
    ) -> None:
        """Enqueue messages, 1,000 to a statement. With a SQLAlchemy connection, they exist only if it commits."""
        db = self._db if connection is None else CallerTransaction(connection)
        source = iter(batch)
        while chunk := list(itertools.islice(source, _ENQUEUE_BATCH)):
            for message in chunk:
                self.emit_before("enqueue", message, delay)
            store = partial(_store, db, [self._row(message) for message in chunk], storable.delay_seconds(delay))
            if connection is None and current_claim.get() is not None:
                patiently(store)  # Callbacks and pipelines enqueue from middleware, which would swallow the error.
            else:
                store()
            for message in chunk:
                self.emit_after("enqueue", message, delay)

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 30000) -> Consumer:
        """`prefetch` is ignored: it follows the measured duration of the queue's messages."""
        if self.session is None:
            raise FanoutError("this broker delivers messages only to a running dramatiq.Worker")
        return Consumer(self.session.dispatcher.active_claims, timeout / 1000, self.session.stopping)

    def flush(self, queue_name: str) -> None:
        """Drop the queue's waiting and finished messages. Tasks are left alone: cancel those."""
        messages.flush(self._db, queue_name)

    def flush_all(self) -> None:
        for queue_name in self.queues:
            self.flush(queue_name)

    def join(self, queue_name: str, *, timeout: int | None = None) -> None:
        """Wait up to `timeout` milliseconds for the queue to have nothing waiting, delayed or running."""
        began = time.monotonic()
        while messages.any_unfinished(self._db, queue_name):
            if timeout is not None and time.monotonic() - began > timeout / 1000:
                raise dramatiq.QueueJoinTimeout(queue_name)
            time.sleep(0.05)

    def policies(self) -> dict[str, Policy]:
        return {name: policy_of(actor) for name, actor in self.actors.items()}

    def worker_info(self, queues: list[str], processes: int, threads: int) -> WorkerInfo:
        return declaring.worker_info(
            self.catalog, self._settings(), self.policies(), queues=queues, processes=processes, threads=threads
        )

    def _row(self, message: Message[Any]) -> messages.NewMessage:
        actor = self.actors.get(message.actor_name)
        priority = -actor.priority if actor else 0  # In Dramatiq, the lower number goes first.
        encoded = storable.message_text(message)
        return messages.NewMessage(message.message_id, message.queue_name, message.actor_name, priority, encoded)


def _store(db: Database | CallerTransaction, rows: list[messages.NewMessage], delay: float) -> None:
    messages.enqueue(schema.checked(db), rows, delay)


class _Retries(middleware.Retries):
    """Leaves a job's messages alone: their retries are settled with their outcomes."""

    def after_process_message(
        self, broker: FanoutBroker, message: Any, *, result: Any = None, exception: Any = None
    ) -> None:
        if exception is not None and getattr(message, "task_id", None) is None:
            super().after_process_message(broker, message, result=result, exception=exception)  # type: ignore[no-untyped-call]


class _Sessions(Middleware):
    """Gives any Worker on the broker a session and, unless a supervisor holds one for it, a lease."""

    def __init__(self) -> None:
        self._lease: Lease | None = None
        self._worker: Worker | None = None  # Once it has started.

    @property
    def actor_options(self) -> set[str]:
        return {OPTION, COROUTINE_OPTION}

    def before_worker_boot(self, broker: FanoutBroker, worker: Worker) -> None:
        queues = _queues_of(broker, worker)
        actor_errors.take_over_logging()
        host = broker.host
        if host is None:
            logs.default_to_stdlib()
            process, shared = new_id(), SharedState()
            info = broker.worker_info(queues, 1, worker.worker_threads)
            if isinstance(worker, TaskWorker):
                info = replace(info, task=worker.task_id)
            self._lease = Lease(broker.pool, info, lambda: {process: shared.started()})
            self._lease.start()
            host = Host(self._lease.worker_id, process, shared, Tally())
        broker.session = Session(
            broker.pool, host, queues, broker.policies(), broker.catalog, worker, broker.shared_loop.loop
        )
        worker.work_queue = broker.session.work_queue  # type: ignore[assignment]

    def after_worker_boot(self, broker: FanoutBroker, worker: Worker) -> None:
        # Each thread sets its own flag as it begins, which would undo a stop that came first.
        while any(each.is_alive() and not each.running for each in worker.workers):
            time.sleep(0.001)
        _wait_for_consumers(worker)
        if broker.session:
            worker.workers.append(broker.session.extra_runs)
            broker.session.start()
        self._worker = worker

    def after_declare_actor(self, broker: FanoutBroker, actor: "dramatiq.Actor[..., Any]") -> None:
        if (worker := self._worker) and (session := broker.session):
            _wait_for_consumers(worker)
            info = broker.worker_info(_queues_of(broker, worker), 1, worker.worker_threads)
            session.dispatcher.serve(info, broker.policies())

    def before_worker_shutdown(self, broker: FanoutBroker, worker: Worker) -> None:
        if broker.session:
            broker.session.drain()

    def after_worker_shutdown(self, broker: FanoutBroker, worker: Worker) -> None:
        if broker.session:
            if cut := broker.session.dispatcher.active_claims.running():
                logs.warn_of_cut_runs(len(cut))
            broker.session.close()
        if self._lease:
            self._lease.stop()
        broker.session = self._lease = self._worker = None
        # A Worker leaves its own middleware behind, which would start consumers for it after it has stopped.
        broker.middleware[:] = [each for each in broker.middleware if getattr(each, "worker", None) is not worker]


def _queues_of(broker: FanoutBroker, worker: Worker) -> list[str]:
    return sorted(name for name in broker.queues if name in (worker.consumer_whitelist or broker.queues))


def _wait_for_consumers(worker: Worker) -> None:
    """A claim is acknowledged through its queue's consumer, which that queue's thread makes after it has begun."""
    while any(each.is_alive() and each.consumer is None for each in worker.consumers.values()):
        time.sleep(0.001)
