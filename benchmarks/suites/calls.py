"""What a provider adds to one call, and how fast a rerun replays 10,000 items of three calls."""

import time
from statistics import median

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.providers import mock_provider

TIMED_CALLS = 1_000
ITEMS, CALLS = 10_000, 3


def _added(bench: Bench) -> Figure:
    figure = Figure("Added to one call, at the median", "fanout", "ms", Target("<", 5))
    with mock_provider(bench, seconds=0) as provider, bench.warm("fanout", load="timed_calls") as deployment:
        for _ in range(bench.repeats):
            task = deployment.app.submit("load", [bench.size(TIMED_CALLS)], params={"url": provider.url})
            deployment.wait([task])
            plain, through = next(task.items("succeeded")).result
            figure.samples.append(1000 * (median(through) - median(plain)))
    return figure


def _replay(bench: Bench) -> list[Figure]:
    items = bench.size(ITEMS)
    rate = Figure(f"A rerun of {items:,} items of {CALLS} calls", "fanout", "items/s", Target(">=", 1000))
    requests = Figure("Requests that it makes", "fanout", "calls", Target("=", 0, every=True))
    with (
        mock_provider(bench, seconds=0) as provider,
        bench.warm("fanout", load="sdk_calls", per_process=200) as deployment,
    ):
        first = deployment.app.submit("load", range(items), params={"url": provider.url, "calls": CALLS})
        deployment.wait([first])
        for _ in range(bench.repeats):
            served, started = provider.served(), time.perf_counter()
            deployment.wait([again := first.rerun()])
            rate.samples.append(items / (time.perf_counter() - started))
            requests.samples.append(provider.served() - served)
            deployment.results([again], items)
    return [rate, requests]


def run(bench: Bench) -> list[Figure]:
    return [_added(bench), *_replay(bench)]
