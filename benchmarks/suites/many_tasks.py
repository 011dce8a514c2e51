"""2,000 tasks of 5 items, submitted eight at a time, until the submitter has seen every one close."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, Target, lead_over_best_peer

TASKS = 2_000
ITEMS = 5
# These would take 20 s or more for each repeat. Rates are compared, and their rows give their count.
FEWER_TASKS = {"celery": 400, "procrastinate": 200, "dramatiq-pg": 200, "dbos": 100}


def run(bench: Bench) -> list[Figure]:
    counts = {name: bench.size(FEWER_TASKS.get(name, TASKS)) for name in bench.systems}
    measure = f"{bench.size(TASKS):,} tasks of {ITEMS} items"
    rates = {
        name: Figure(measure, f"{name}, {count} tasks" if name in FEWER_TASKS else name, "tasks/s")
        for name, count in counts.items()
    }
    for name in bench.turns(bench.systems):
        with bench.warm(name) as deployment:
            rates[name].samples.append(counts[name] / deployment.run(ITEMS, tasks=counts[name]).elapsed)
    return [*rates.values(), *lead_over_best_peer(rates, Target(">=", 2))]
