"""32 processes of 8 threads on items of 1 s with no cap. The ideal keeps every thread busy from submit to close."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.deployment import Deployment
from benchmarks.harness.figures import Figure, Target

PROCESSES = 32
THREADS = 8
SECONDS = 1
ITEMS_FOR_A_THREAD = 20


def _measure(deployment: Deployment, threads: int, rounds: int) -> tuple[float, int]:
    connections: list[int] = []
    deployment.run(threads, seconds=SECONDS)
    timed = deployment.run(
        threads * rounds, seconds=SECONDS, watch=lambda: connections.append(deployment.most_connections())
    )
    return 100 * rounds * SECONDS / timed.elapsed, max(connections)


def run(bench: Bench) -> list[Figure]:
    processes = bench.size(PROCESSES, least=2)
    share = Figure(f"Share of the ideal rate, {processes} x {THREADS} threads", "fanout", "%", Target(">=", 90))
    held = Figure("Most connections of a process", "fanout", "connections", Target("<=", 5, every=True))
    for name in bench.turns(bench.systems):
        with bench.deploy(name) as deployment:
            deployment.start_workers(processes, THREADS)
            percent, connections = _measure(deployment, processes * THREADS, bench.size(ITEMS_FOR_A_THREAD, least=2))
        share.samples.append(percent)
        held.samples.append(connections)
    return [share, held]
