"""The server's metrics. They are read from the database at each scrape, so every replica reports the same."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, get_args

import structlog
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fanout_core.model.errors import FanoutError
from fanout_core.model.stall import StallCause
from fanout_core.model.states import TaskState
from fanout_core.store.connection.database import Database, Executor, Impatient
from fanout_core.store.operation import overview

PATIENCE = 4.0  # Seconds. With a connection attempt's 3, a scrape ends inside Prometheus's default timeout of 10.

# A metric's name, the field that it reports, and its help. A field of None, "no bound", is reported as +Inf.
_QUEUE_GAUGES = (
    ("fanout_queue_cap", "concurrency", "The most items that may run at once, across all workers."),
    (
        "fanout_queue_ready",
        "ready",
        "Items and ordinary messages that are due and unclaimed. "
        "Past 10,000 of a job, it comes from the tasks' counters, and includes items that are not yet queued.",
    ),
    ("fanout_queue_delayed", "delayed", "Messages in backoff or delayed, and items that sleep or wait for a subtask."),
    ("fanout_queue_running", "running", "Claims that count against the cap, a batch as one. It can pass the threads."),
    ("fanout_queue_control", "control", "Managers and hooks that are due or running, and tasks with parents to wake."),
    ("fanout_queue_items_left", "items_left", "Items with no outcome yet, in tasks that are not paused or ending."),
    ("fanout_queue_demand", "demand", "Threads that the queue could keep busy now."),
    ("fanout_queue_oldest_wait_seconds", "oldest_wait", "The oldest due message's wait. It grows during a large task."),
    ("fanout_queue_stalled_seconds", "stalled_for", "How long due work has waited with no item claimed."),
    ("fanout_queue_workers", "workers", "Live workers that take work from the queue, and are not draining."),
    ("fanout_queue_threads", "threads", "Threads of those workers, which other queues may share."),
)
_LIMIT_GAUGES = (
    ("fanout_limit_concurrency", "concurrency", "The most handlers that may hold the limit at once."),
    ("fanout_limit_running", "running", "Handlers that hold the limit."),
    ("fanout_limit_waiting", "waiting", "Handlers that wait for the limit."),
    ("fanout_limit_shut_seconds", "shut_for", "What is left of a provider's Retry-After."),
    ("fanout_limit_found_rate", "found_rate", "Units each second that 429s have lowered the pace to."),
    ("fanout_limit_groups", "active_groups", "Groups of a per_group limit that are held or called in the last minute."),
)
_ECONOMY_GAUGES = (
    ("fanout_economy_batches", "A provider's batches that are out."),
    ("fanout_economy_calls", "The calls in them."),
    ("fanout_economy_oldest_seconds", "How long the oldest of them has been out."),
)

Family = TypeVar("Family", CounterMetricFamily, GaugeMetricFamily)
Labels = TypeVar("Labels", bound=tuple[str, ...])

log = structlog.get_logger(__name__)


class ClusterCollector(Collector):
    """Reads on one connection of its own. If the database does not answer, it reports only `fanout_database_up 0`."""

    def __init__(self, db: Database, patience: float = PATIENCE) -> None:
        self._db = db.with_pool(1)
        self._patience = patience
        self._lock = threading.Lock()
        self._metrics: list[Metric] = []
        self._read_at = -math.inf

    def describe(self) -> Iterable[Metric]:
        """Keeps a registry from calling `collect` to learn the names."""
        return []

    def collect(self) -> Iterable[Metric]:
        asked_at = time.monotonic()
        with self._lock:
            # Scrapes that overlap share one reading, so in an outage they do not wait one after another.
            if self._read_at < asked_at:
                self._metrics = self._read()
                self._read_at = time.monotonic()
            return self._metrics

    def close(self) -> None:
        """Close its connection. A later scrape opens another."""
        self._db.close()

    def _read(self) -> list[Metric]:
        db = Impatient(self._db, self._patience)
        try:
            metrics = [*_queues(db), *_limits(db), *_workers(db), _spending(db), *_economy(db), *_upkeep(db)]
        except FanoutError as error:
            log.warning("metrics_unavailable", error=str(error))
            metrics = []
        up = GaugeMetricFamily("fanout_database_up", "Whether the database answered this scrape.", int(bool(metrics)))
        return [up, *metrics]


def _queues(db: Executor) -> Iterator[Metric]:
    queues = overview.queues(db)
    yield from _gauges(_QUEUE_GAUGES, "queue", queues)
    tasks = {(queue.name, str(state)): 0 for queue in queues for state in TaskState} | overview.task_counts(db)
    yield _filled(
        GaugeMetricFamily(
            "fanout_tasks", "Open tasks and subtasks, and those closed in 24 hours.", labels=("queue", "state")
        ),
        tasks,
    )


def _limits(db: Executor) -> Iterator[Metric]:
    limits = overview.limits(db)
    yield from _gauges(_LIMIT_GAUGES, "limit", limits)
    yield _filled(
        GaugeMetricFamily("fanout_limit_rate", "Units that the limit allows each second.", labels=("limit",)),
        {(each.name,): each.rate / each.period if each.rate is not None and each.period else None for each in limits},
    )
    yield _filled(
        GaugeMetricFamily(
            "fanout_limit_held", "Whether it is held, or for how many groups.", labels=("limit", "reason")
        ),
        {(each.name, reason): number for each in limits for reason, number in each.held_by.items()},
    )
    yield _filled(
        GaugeMetricFamily(
            "fanout_limit_outage_seconds",
            "How long the provider has been down, even past the limit's patience.",
            labels=("limit",),
        ),
        {(each.name,): each.outage.seconds if each.outage else 0 for each in limits},
    )
    yield _filled(
        GaugeMetricFamily("fanout_limit_next_probe_seconds", "Time until an outage is probed.", labels=("limit",)),
        {(each.name,): (each.outage and each.outage.next_probe_in) or 0 for each in limits},
    )
    yield _filled(
        CounterMetricFamily("fanout_limit_spent_total", "Units granted under the limit's rate.", labels=("limit",)),
        {(each.name,): each.spent for each in limits},
    )


def _workers(db: Executor) -> Iterator[Metric]:
    workers = [worker for worker in overview.workers(db) if worker.task is None]
    draining = sum(worker.draining for worker in workers)
    yield _filled(
        GaugeMetricFamily("fanout_workers", "Workers that hold their lease.", labels=("state",)),
        {("active",): len(workers) - draining, ("draining",): draining},
    )
    yield _filled(
        GaugeMetricFamily("fanout_workers_stalled", "Workers that cannot do their work.", labels=("cause",)),
        {(cause,): sum(worker.stall_cause == cause for worker in workers) for cause in get_args(StallCause)},
    )
    threads = sum(worker.processes * worker.threads for worker in workers if not worker.draining)
    yield GaugeMetricFamily("fanout_worker_threads", "Threads of the active workers.", threads)


def _spending(db: Executor) -> Metric:
    family = CounterMetricFamily(
        "fanout_spent_total", "What providers' calls and ctx.spend have spent.", labels=("job_name", "name")
    )
    return _filled(family, overview.job_spending(db))


def _economy(db: Executor) -> Iterator[Metric]:
    out = overview.open_batches(db)
    for place, (name, text) in enumerate(_ECONOMY_GAUGES):
        values = {(provider,): figures[place] for provider, figures in out.items()}
        yield _filled(GaugeMetricFamily(name, text, labels=("provider",)), values)


def _upkeep(db: Executor) -> Iterator[Metric]:
    upkeep = overview.upkeep(db)
    yield CounterMetricFamily("fanout_reclaimed_workers_total", "Workers whose lease lapsed.", upkeep.reclaimed_workers)
    yield CounterMetricFamily("fanout_reclaimed_claims_total", "Claims that they held.", upkeep.reclaimed_claims)
    yield GaugeMetricFamily(
        "fanout_sweeper_last_run_timestamp_seconds",
        "When the last sweep ended, or 0 if none has.",
        upkeep.swept_at.timestamp() if upkeep.swept_at else 0,
    )


def _gauges(
    gauges: Iterable[tuple[str, str, str]], label: str, statuses: Sequence[overview.QueueStatus | overview.LimitStatus]
) -> Iterator[Metric]:
    for name, field, text in gauges:
        values = {(status.name,): getattr(status, field) for status in statuses}
        yield _filled(GaugeMetricFamily(name, text, labels=(label,)), values)


def _filled(family: Family, values: Mapping[Labels, float | None]) -> Family:
    for labels, value in values.items():
        family.add_metric(labels, math.inf if value is None else value)
    return family
