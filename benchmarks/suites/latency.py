"""From the start of submit until the submitter sees the close, on idle workers."""

import random
import time
from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.deployment import Deployment
from benchmarks.harness.figures import Figure, Target, lead_over_best_peer

# For each size of task, how many times faster than the best peer Fanout should be.
LEADS = {1: 1, 100: 3}
# A pause lets the workers fall idle. It varies, so that submits do not keep step with a peer's polling.
PAUSE_SECONDS = (0.05, 0.2)
# For each size in each repeat: a quick system gives about ten samples, and a slow one two.
SAMPLING_SECONDS = 1.5


def _milliseconds(deployment: Deployment, items: int, seconds: float) -> Iterator[float]:
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(random.uniform(*PAUSE_SECONDS))
        yield deployment.run(items).elapsed * 1000
        if time.monotonic() > deadline:
            return


def run(bench: Bench) -> list[Figure]:
    times = {n: {name: Figure(f"Submit to closed, N = {n}", name, "ms") for name in bench.systems} for n in LEADS}
    for name in bench.turns(bench.systems):
        with bench.warm(name) as deployment:
            for items in LEADS:
                times[items][name].samples += _milliseconds(deployment, items, SAMPLING_SECONDS * bench.scale)

    figures: list[Figure] = []
    for items, lead in LEADS.items():
        figures += [*times[items].values(), *lead_over_best_peer(times[items], Target(">=", lead), lower_wins=True)]
    return figures
