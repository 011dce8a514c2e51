"""Async calls of 4 s, 5,000 and then 10,000 at once, on 2 processes, against a bare asyncio script.

With the SDK, both use `openai`, and Fanout stores and prices each call through a provider.
"""

import json
import math
import os
import resource
import sys
import time
from contextlib import suppress

from benchmarks.harness.bench import PROCESSES, Bench
from benchmarks.harness.checks import check_outcomes
from benchmarks.harness.deployment import RUN_SECONDS
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.processes import Process, peak_megabytes
from benchmarks.harness.providers import mock_provider

# The targets are for the first.
AT_ONCE = (5_000, 10_000)
ROUNDS = 3
CALL_SECONDS = 4
SCRIPT = "bare asyncio"
# For whatever else a process has open.
SPARE_FILES = 500


def _allow_sockets(count: int) -> None:
    """Raise the limit on open files, for this process and those that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + SPARE_FILES), hard))
        return
    raise BenchmarkError(f"{count:,} calls at once need {count + SPARE_FILES:,} open files, and `ulimit -Hn` is {hard}")


def _script_rate(bench: Bench, at_once: int, seconds: float, sdk: bool) -> float:
    calls = ROUNDS * at_once
    with mock_provider(bench, seconds=seconds) as provider:
        command = [sys.executable, "-m", "benchmarks.drivers.calls", provider.url, str(calls), str(at_once)]
        command += ["sdk"] * sdk
        script = Process(command, os.environ, bench.folder / f"{SCRIPT}.log", talks=True)
        try:
            if (line := script.receive(RUN_SECONDS)) is None:
                raise script.failure(f"did not finish within {RUN_SECONDS} s")
        finally:
            script.kill()
    done = json.loads(line)
    check_outcomes(SCRIPT, [{"closes": None, "results": done["results"]}], 1, calls)
    return calls / float(done["elapsed"])


def _fanout(bench: Bench, at_once: int, seconds: float, sdk: bool) -> tuple[float, int, int, float]:
    """Return the rate, the most calls at once, and the most threads and memory of all the worker's processes."""
    calls, threads = ROUNDS * at_once, []
    with (
        mock_provider(bench, seconds=seconds) as provider,
        bench.warm(
            "fanout", load="sdk_calls" if sdk else "async_calls", per_process=math.ceil(at_once / PROCESSES)
        ) as deployment,
    ):
        processes, started = deployment.worker_processes(), time.perf_counter()
        task = deployment.app.submit("load", range(calls), params={"url": provider.url})
        deployment.wait([task], lambda: threads.append(sum(process.num_threads() for process in processes)))
        rate = calls / (time.perf_counter() - started)
        memory, log = sum(map(peak_megabytes, processes)), provider.log()
        if failed := log.failed_items(task, calls):
            raise deployment.workers[0].failure(f"failed {len(failed)} of {calls} items")
    return rate, log.most_in_flight, max(threads), memory


def _figures(bench: Bench, at_once: int, sdk: bool, judged: bool) -> list[Figure]:
    seconds, subject = max(1, CALL_SECONDS * bench.scale), f"{at_once:,} at once"
    rates = {
        name: Figure(f"{ROUNDS * at_once:,} calls of {seconds:g} s", name, "items/s") for name in ("fanout", SCRIPT)
    }
    share = Figure("Share of the script's rate", subject, "%", Target(">=", 85) if judged else None)
    measured = [
        rates["fanout"],
        Figure("Most calls in flight", subject, "calls"),
        Figure("Threads in all", subject, "threads", Target("<", 100, every=True) if judged else None),
        Figure("Peak memory in all", subject, "MB", Target("<", 600 if sdk else 400, every=True) if judged else None),
    ]
    for name in bench.turns(list(rates)):
        if name == SCRIPT:
            rates[name].samples.append(_script_rate(bench, at_once, seconds, sdk))
        else:
            for figure, value in zip(measured, _fanout(bench, at_once, seconds, sdk), strict=True):
                figure.samples.append(value)
    share.samples.append(100 * rates["fanout"].median / rates[SCRIPT].median)
    return [*rates.values(), share, *measured[1:]]


def run(bench: Bench, sdk: bool = False) -> list[Figure]:
    first, second = (bench.size(count, least=PROCESSES) for count in AT_ONCE)
    _allow_sockets(second)
    figures = _figures(bench, first, sdk, judged=True) + _figures(bench, second, sdk, judged=False)
    measures = [figure.measure for figure in figures]
    return sorted(figures, key=lambda figure: measures.index(figure.measure))
