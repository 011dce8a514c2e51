"""Instant items on a queue where 100,000 others sleep, against a deployment with no sleepers."""

import json
import os
import subprocess
import sys
import time

from benchmarks.harness.bench import Bench
from benchmarks.harness.deployment import RUN_SECONDS, Deployment
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target, ratio

SLEEPERS = 100_000
ITEMS = 20_000
RUNS = 5
LOOK_SECONDS = 0.5
ASLEEP = "SELECT count(*) FROM fanout.item WHERE task_id = %(task)s AND sleeping"


def _put_to_sleep(deployment: Deployment, sleepers: int) -> float:
    """Return how many fell asleep in a second."""
    started = time.perf_counter()
    task = deployment.app.submit("load", range(sleepers))
    while deployment.app.backend.db.rows(ASLEEP, {"task": task.id})[0][0] < sleepers:
        if task.status().settled or time.perf_counter() - started > RUN_SECONDS:
            raise BenchmarkError(f"a task of {sleepers} sleepers got no further than {task.status()}")
        time.sleep(LOOK_SECONDS)
    return sleepers / (time.perf_counter() - started)


def _threads_wanted(deployment: Deployment) -> int:
    command = [sys.executable, "-m", "fanout_core", "queues", "--json"]
    shown = subprocess.check_output(command, env=os.environ | {"FANOUT_DATABASE_URL": deployment.url})
    return sum(queue["running"] + queue["demand"] for queue in json.loads(shown))


def run(bench: Bench) -> list[Figure]:
    sleepers, items = bench.size(SLEEPERS), bench.size(ITEMS)
    falling = Figure("Items that fall asleep", "fanout", "items/s")
    held = Figure(
        f"Threads that {sleepers:,} sleepers hold or ask for", "fanout", "threads", Target("=", 0, every=True)
    )
    beside, alone = (Figure(f"{items:,} instant items", name, "items/s") for name in ("beside sleepers", "alone"))
    for name in bench.turns(bench.systems):
        with bench.warm(name, load="sleepers") as sleepy, bench.warm(name, load="sleepers") as empty:
            falling.samples.append(_put_to_sleep(sleepy, sleepers))
            held.samples.append(_threads_wanted(sleepy))
            for _ in range(RUNS):
                beside.samples.append(sleepy.run(items).rate)
                alone.samples.append(empty.run(items).rate)
    return [falling, held, beside, alone, ratio("Rate beside sleepers", beside, alone, Target(">=", 0.9))]
