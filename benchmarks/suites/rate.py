"""Four separate workers share a limit of 50 calls a second. Each call notes when the limit let it through."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import most_in_window
from benchmarks.harness.figures import Figure, Target

WORKERS = 4
RATE = 50
CALLS = 500


def run(bench: Bench) -> list[Figure]:
    used = Figure(f"Share of a {RATE}/s limit used by {WORKERS} workers", "fanout", "%", Target(">=", 90))
    most = Figure("Most calls in any one second", "fanout", "calls", Target("<=", RATE, every=True))
    for name in bench.turns(bench.systems):
        with bench.deploy(name, rate=RATE) as deployment:
            for _ in range(WORKERS):
                deployment.start_workers(1)
            calls = [result["start"] for result in deployment.run(bench.size(CALLS, least=2 * RATE)).results]
        used.samples.append(100 * (len(calls) - 1) / (max(calls) - min(calls)) / RATE)
        most.samples.append(most_in_window(calls, 1))
    return [used, most]
