"""100,000 items of two calls with prompts of 20 kB, through a batch API that keeps to its vendor's limits."""

import math
import time
from collections import Counter
from contextlib import closing, suppress
from typing import Any

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.processes import peak_megabytes

ITEMS, CALLS, PROMPT_BYTES = 100_000, 2, 20_000
SECONDS = 3 * 3600


def _shop() -> Any:
    """The tests' mock, which here keeps a count of each prompt and not the prompt itself."""
    from tests.support.batch_vendor import BatchVendor

    shop: Any = BatchVendor()
    shop.paid, shop.rounds = Counter(), set()

    def count(asked: Any) -> str:
        shop.vendor.asked.clear()
        shop.paid[name := asked.prompt.partition("|")[0]] += 1
        shop.rounds.add((name.split()[0], id(asked.headers)))  # A batch's lines share its headers.
        return str(name)

    shop.vendor.instead = count
    return shop


def _own_megabytes(server: psutil.Process) -> float:
    """The most that any of Postgres's processes holds now, apart from the buffers that they share."""
    most = 0
    for process in server.children():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            most = max(most, memory.rss - memory.shared)
    return most / 1e6


def _measure(bench: Bench, protocol: str, items: int) -> list[Figure]:
    from tests.support.vendor import KEY, MODEL, PRICE, PRICES

    peak = in_postgres = 0.0
    with closing(_shop()) as shop:
        vendor = {"url": shop.url, "protocol": protocol, "key": KEY, "model": MODEL, "prices": PRICES}
        with bench.warm("fanout", load="economy", vendor=vendor, prompt_bytes=PROMPT_BYTES) as deployment:
            started, task = time.monotonic(), deployment.app.submit("load", range(items), economy=True)
            while not task.status().done:
                if time.monotonic() - started > SECONDS or task.status().state == "paused":
                    raise BenchmarkError(f"an economy task got no further than {task.waiting()}")
                with suppress(TimeoutError):
                    task.wait(1)
                peak = max(peak, *map(peak_megabytes, deployment.worker_processes()))
                in_postgres = max(in_postgres, _own_megabytes(psutil.Process(bench.postgres.pid)))
            seconds, spent = time.monotonic() - started, task.status().spent["usd"]
            deployment.results([task], items)
        if shop.leftovers or len(shop.paid) != CALLS * items:
            raise BenchmarkError(f"{len(shop.paid)} calls were answered, and {shop.leftovers} are left at the provider")
        rounds = Counter(turn for turn, _ in shop.rounds)
        fewest = math.ceil(max(items / shop.most_requests[protocol], items * PROMPT_BYTES / shop.most_bytes[protocol]))
        return [
            Figure("Most times that a call was paid for", protocol, "x", Target("=", 1), [max(shop.paid.values())]),
            Figure("Share of the full price", protocol, "x", Target("=", 0.5), [float(spent / PRICE / CALLS / items)]),
            Figure(
                "Batches in a round, over the fewest", protocol, "x", Target("<=", 2), [max(rounds.values()) / fewest]
            ),
            Figure("Peak resident memory of a worker's process", protocol, "MB", Target("<", 400), [peak]),
            Figure("Most memory of its own in a Postgres process", protocol, "MB", Target("<", 400), [in_postgres]),
            Figure(f"{items:,} items of {CALLS} calls", protocol, "s", None, [seconds]),
        ]


def run(bench: Bench) -> list[Figure]:
    figures = [figure for name in ("openai", "anthropic") for figure in _measure(bench, name, bench.size(ITEMS))]
    return sorted(figures, key=lambda figure: figure.measure)
