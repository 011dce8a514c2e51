"""10,000 documents, each with a parse and two paid calls, through limits, errors, an outage and a worker's death."""

import ast
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import psutil

from benchmarks.documents import work
from benchmarks.drivers import chat
from benchmarks.harness.bench import Bench
from benchmarks.harness.deployment import Deployment
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.processes import peak_megabytes
from benchmarks.harness.providers import Log, Provider, mock_provider
from benchmarks.harness.systems import SYSTEMS

DOCUMENTS = 10_000
CALL_SECONDS = 2
SPREAD_SECONDS = 0.5
ERROR_SHARE = 0.01
OUTAGE_SECONDS = 10
BURST_SECONDS = 2

# By short name: each measure, its unit, and Fanout's target.
MEASURES = {
    "lost": ("Documents lost", "items", Target("=", 0, every=True)),
    "twice": ("Calls paid twice", "calls", None),
    "cut": ("Calls that the killed worker had in flight", "calls", None),
    "beyond": ("Calls paid twice beyond those", "calls", Target("=", 0, every=True)),
    "age": ("The earliest of these was answered before the kill by", "ms", None),
    "seconds": ("Time", "s", None),
    "ratio": ("Time against the provider's minimum", "x", Target("<=", 1.07)),
    "throttled": ("Calls refused with a 429", "calls", Target("=", 0, every=True)),
    "outage": ("Calls into the outage", "calls", None),
    "memory": ("Peak memory of the workers", "MB", None),
    "cpu": ("Share of the machine's CPU in use", "%", None),
    "lines": ("Lines that the user writes", "lines", Target("<=", 12)),
}


class _Watch:
    """Follows the workers' memory, and replaces one of them once half of the calls have been served."""

    def __init__(self, deployment: Deployment, provider: Provider, calls: int) -> None:
        self._deployment = deployment
        self._provider = provider
        self._calls = calls
        self.megabytes = 0.0
        self.killed_at = 0.0

    def __call__(self) -> None:
        self.megabytes = max(self.megabytes, sum(map(peak_megabytes, self._deployment.worker_processes())))
        if not self.killed_at and self._provider.served() >= self._calls // 2:
            victim = self._deployment.workers[-1]
            victim.kill()
            self.killed_at = victim.killed_at
            self._deployment.start_workers(1)


def minimum_seconds(documents: int, outage: float) -> float:
    """Return the time that no client can beat. The limits are full at the start, and again after the outage."""
    calls = documents * len(work.QUESTIONS)
    tokens = sum(map(work.length, range(documents))) * len(work.QUESTIONS)
    at_the_limits = 60 * max(calls / work.REQUESTS_A_MINUTE, tokens / work.TOKENS_A_MINUTE)
    saved_up = BURST_SECONDS + min(BURST_SECONDS, outage)
    return max(0, at_the_limits - saved_up) + outage + CALL_SECONDS - SPREAD_SECONDS


def lines_of_code(path: Path) -> int:
    """Count the lines that are not blank, a comment or the file's docstring."""
    source = path.read_text()
    lines = source.splitlines()[ast.parse(source).body[0].end_lineno :]
    return sum(1 for line in map(str.strip, lines) if line and not line.startswith("#"))


def count_lost(name: str, results: list[work.Document], log: Log, documents: int) -> int:
    """Return how many documents have no result. Raise if a result is wrong, doubled, or was never paid for."""
    missing, paid = set(range(documents)), {n for _, n in log.answers}
    for result in results:
        n = result["n"]
        answers = [work.call_number(n, question) for question in work.QUESTIONS]
        right = {"n": n, "tokens": work.length(n), "answers": answers}
        if n not in missing or result != right or not paid.issuperset(answers):
            raise BenchmarkError(f"{name} gave a wrong or doubled result: {result}")
        missing.remove(n)
    return len(missing)


def count_repeats(log: Log, killed_at: float) -> dict[str, float]:
    """Count the calls that were served again, and those of them that were not in flight at the kill."""
    again = Counter(n for _, n, status in log.calls if status == 200)
    again.subtract(set(again))
    # A dying process takes a moment to close its connections, so its last answers do not look abandoned.
    open_then = Counter(n for at, n, status in log.calls if status == 200 and at <= killed_at)
    open_then -= Counter(n for at, n in log.answers if at < killed_at)
    cut = Counter(log.abandoned) | (open_then & again)
    beyond = again - cut
    earliest = min((at for at, n in log.answers if n in beyond), default=killed_at)
    return {
        "twice": again.total(),
        "cut": cut.total(),
        "beyond": beyond.total(),
        "age": 1000 * max(0, killed_at - earliest),
    }


def check_total(spent: Decimal, log: Log, killed_at: float) -> None:
    """Raise unless the total equals the bill, but for calls that were paid twice and first begun before the kill."""
    served = Counter(n for _, n in log.answers)
    price = {n: chat.TOKEN_PRICE * work.length(n // len(work.QUESTIONS)) for n in served}
    early = {n for at, n, status in log.calls if status == 200 and at <= killed_at}
    bill = sum(price[n] * times for n, times in served.items())
    cut = sum(price[n] for n, times in served.items() if times > 1 and n in early)
    if not bill - cut <= spent <= bill:
        raise BenchmarkError(f"fanout counted ${spent} of a bill of ${bill}, of which the kill cut off ${cut}")


def _measure(bench: Bench, name: str, documents: int, outage: float) -> dict[str, float]:
    calls, program = documents * len(work.QUESTIONS), f"with_{name}"
    behaviour = {
        "seconds": CALL_SECONDS,
        "spread": SPREAD_SECONDS,
        "error_share": ERROR_SHARE,
        "requests_a_minute": work.REQUESTS_A_MINUTE,
        "tokens_a_minute": work.TOKENS_A_MINUTE,
        "burst_seconds": BURST_SECONDS,
        "hints": True,
        "outage_after": calls // 4,
        "outage_seconds": outage,
    }
    system = replace(SYSTEMS[name], driver="documents.py", app=f"benchmarks.documents.{program}:app")
    with ExitStack() as stack:
        provider = stack.enter_context(mock_provider(bench, **behaviour))
        deployment = stack.enter_context(bench.deploy(system, program=name, provider=provider.url))
        for _ in range(1 if system.kind == "script" else work.WORKERS):
            deployment.start_workers(1)
        watch = _Watch(deployment, provider, calls)
        psutil.cpu_percent()
        started = time.monotonic()
        timing, [outcome] = deployment.run_unchecked(documents, watch=watch)
        cpu, log = psutil.cpu_percent(), provider.log()
        if name == "fanout":
            check_total(next(deployment.app.tasks()).status().spent["usd"], log, watch.killed_at)
    if not (watch.killed_at and log.times(503)):
        raise BenchmarkError(f"{name} ended before the outage or the kill")
    lost = count_lost(name, outcome["results"], log, documents)
    # How long a submitter waits for a lost document is only its own choice.
    seconds = log.answers[-1][0] - started if lost else timing["elapsed"]
    return count_repeats(log, watch.killed_at) | {
        "lost": lost,
        "seconds": seconds,
        "ratio": seconds / minimum_seconds(documents, outage),
        "throttled": len(log.times(429)),
        "outage": len(log.times(503)),
        "memory": watch.megabytes,
        "cpu": cpu,
        "lines": lines_of_code(Path(work.__file__).with_stem(program)),
    }


def run(bench: Bench) -> list[Figure]:
    documents, outage = bench.size(DOCUMENTS, least=500), max(2, OUTAGE_SECONDS * min(1, bench.scale))
    figures = {
        (short, name): Figure(measure, name, unit, target if name == "fanout" else None)
        for short, (measure, unit, target) in MEASURES.items()
        for name in bench.systems
    }
    for name in bench.turns(bench.systems):
        for short, value in _measure(bench, name, documents, outage).items():
            figures[short, name].samples.append(value)
    least = Figure(f"Minimum for {documents:,} documents", "provider", "s", None, [minimum_seconds(documents, outage)])
    return [least, *figures.values()]
