"""A worker's metrics. Processes send their supervisor what they have counted, so totals outlive any process.

prometheus-client renders them, but its own counters do not fit. They cannot be added up across processes, except in
its multiprocess mode, which keeps two files for every process that ever ran: a scrape takes 3 ms at first, and 280 ms
after 1,000 replacements. That mode also applies to the app's own metrics, and takes 3.1 µs to observe a duration,
against 0.2 µs here.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fanout_core.model.encoding import storable
from fanout_core.telemetry import traces

Labels = tuple[str, ...]
Counts = list[tuple[str, Labels, list[float]]]

# Seconds, from a no-op item to the default timeout.
BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Series(NamedTuple):
    name: str
    labels: Labels
    help: str


OUTCOMES = Series(
    "fanout_outcomes_total",
    ("queue", "job_name", "outcome"),
    "Items and ordinary messages that succeeded or failed for good.",
)
RETRIES = Series("fanout_retries_total", ("queue", "job_name"), "Runs that ended in an error and spent a retry.")
DEATHS = Series(
    "fanout_process_deaths_total", ("cause",), "Worker processes that crashed, hung, stalled or were stopped."
)
HANDLER = Series("fanout_handler_seconds", ("queue", "job_name"), "Time in handlers, waits for limits included.")
QUEUE_WAIT = Series("fanout_queue_wait_seconds", ("queue",), "Time from an item being ready to its claim.")
LIMIT_WAIT = Series("fanout_limit_wait_seconds", ("limit",), "Time that handlers waited for a limit.")
SETTLE = Series("fanout_settle_seconds", (), "Time of a round trip that settles outcomes and claims more work.")
CALLS = Series(
    "fanout_provider_calls_total",
    ("provider", "model"),
    "Calls that a provider answered, without replays and refusals.",
)
TOKENS = Series("fanout_provider_tokens_total", ("provider", "model", "kind"), "Their input and output tokens.")
DOLLARS = Series("fanout_provider_usd_total", ("provider", "model"), "What those with a known price cost.")
CALL = Series(
    "fanout_provider_call_seconds",
    ("provider", "model"),
    "Time from sending a call to its whole answer, except under economy.",
)
COUNTERS = (OUTCOMES, RETRIES, DEATHS, CALLS, TOKENS, DOLLARS)
HISTOGRAMS = (HANDLER, QUEUE_WAIT, LIMIT_WAIT, SETTLE, CALL)

_MOST_MODELS = 50  # In a process. A model's name may come from a task's params, so the rest count as "other".
_models: set[str] = set()


class Tally(Collector):
    """Counters, and histograms held as a count for each bucket followed by the sum."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[tuple[str, Labels], list[float]] = {}

    def count(self, series: Series, labels: Labels, amount: float = 1) -> None:
        self.add([(series.name, labels, [amount])])

    def observe(self, series: Series, labels: Labels, durations: Iterable[float]) -> None:
        values = [0.0] * (len(BUCKETS) + 2)
        for seconds in durations:
            values[bisect_left(BUCKETS, seconds)] += 1
            values[-1] += seconds
        self.add([(series.name, labels, values)])

    def add(self, counts: Counts) -> None:
        """Add what `take` returned, here or in another process."""
        with self._lock:
            for name, labels, values in counts:
                key = (name, tuple(labels))
                before = self._values.get(key)
                self._values[key] = [a + b for a, b in zip(before, values, strict=True)] if before else values

    def take(self) -> Counts:
        """Return all that was counted since the last call."""
        with self._lock:
            values, self._values = self._values, {}
        return [(name, labels, counted) for (name, labels), counted in values.items()]

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            rows = sorted(self._values.items())
        for series in COUNTERS:
            counter = CounterMetricFamily(series.name, series.help, labels=series.labels)
            for labels, values in ((key[1], values) for key, values in rows if key[0] == series.name):
                counter.add_metric(labels, values[0])
            yield counter
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for series in HISTOGRAMS:
            histogram = HistogramMetricFamily(series.name, series.help, labels=series.labels)
            for labels, values in ((key[1], values) for key, values in rows if key[0] == series.name):
                histogram.add_metric(labels, list(zip(bounds, accumulate(values[:-1]), strict=True)), values[-1])
            yield histogram


def count_call(
    tally: Tally,
    provider: str,
    model: str | None,
    tokens: Sequence[int] | None,
    usd: Decimal | None,
    seconds: float | None,
) -> None:
    """Put an answered call in the metrics, and on its span, which is the current one.

    A call in a provider's batch has no `seconds`, since its hours would drown the others.
    """
    model, used = storable(model or "", 100), dict(zip(("input", "output"), tokens or (), strict=False))
    about = {f"{kind}_tokens": number for kind, number in used.items()}
    traces.annotate(
        provider=provider, model=model or None, usd=None if usd is None else float(usd), seconds=seconds, **about
    )
    if len(_models) < _MOST_MODELS:
        _models.add(model)
    labels = provider, model if model in _models else "other"
    tally.count(CALLS, labels)
    if seconds is not None:
        tally.observe(CALL, labels, [seconds])
    for kind, number in used.items():
        tally.count(TOKENS, (*labels, kind), number)
    if usd is not None:
        tally.count(DOLLARS, labels, float(usd))
