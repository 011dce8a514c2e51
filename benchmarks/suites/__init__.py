"""The suites, in the order in which a complete run takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure
from benchmarks.harness.systems import PEERS, SYSTEMS
from benchmarks.suites import (
    batches,
    browsing,
    budget,
    cached,
    calls,
    cap,
    distant,
    documents,
    economy,
    export,
    export_reads,
    fairness,
    frames,
    groups,
    history,
    idle,
    in_flight,
    kill,
    large_results,
    latency,
    limit_step,
    many_parents,
    many_tasks,
    million,
    on_item,
    outage,
    pace,
    queues,
    rate,
    reading,
    sleepers,
    subscribers,
    subtasks,
    throughput,
    waiters,
    wide,
)


@dataclass(frozen=True)
class Suite:
    """A measurement, the systems that take part, and how often it is repeated unless the command line says."""

    run: Callable[[Bench], list[Figure]]
    systems: Sequence[str] = ("fanout",)
    repeats: int = 3


# A suite that runs once is long enough to be steady, or takes several samples by itself.
SUITES = {
    "documents": Suite(documents.run, ("fanout", "asyncio", "celery", "dbos"), repeats=1),
    "throughput": Suite(throughput.run, [name for name, system in SYSTEMS.items() if system.kind != "script"]),
    "latency": Suite(latency.run, ("fanout", *PEERS)),
    "cap": Suite(cap.run, ("fanout", "pgqueuer")),
    "many-tasks": Suite(many_tasks.run, ("fanout", *PEERS)),
    "rate": Suite(rate.run, repeats=1),
    "fairness": Suite(fairness.run, repeats=1),
    "idle": Suite(idle.run, repeats=1),
    "kill": Suite(kill.run, repeats=1),
    "wide": Suite(wide.run, repeats=1),
    "history": Suite(history.run),
    "million": Suite(million.run, repeats=1),
    "subscribers": Suite(subscribers.run),
    "browsing": Suite(browsing.run, repeats=1),
    "export": Suite(export.run, repeats=1),
    "frames": Suite(frames.run, repeats=1),
    "outage": Suite(outage.run, repeats=1),
    "pace": Suite(pace.run, repeats=1),
    "in-flight": Suite(in_flight.run, repeats=1),
    "sdk-in-flight": Suite(partial(in_flight.run, sdk=True), repeats=1),
    "calls": Suite(calls.run, repeats=1),
    "economy": Suite(economy.run, repeats=1),
    "limit-step": Suite(limit_step.run),
    "waiters": Suite(waiters.run),
    "groups": Suite(groups.run),
    "large-results": Suite(large_results.run, repeats=1),
    "queues": Suite(queues.run),
    "export-reads": Suite(export_reads.run, repeats=1),
    "distant": Suite(distant.run),
    "budget": Suite(budget.run),
    "cached": Suite(cached.run, repeats=1),
    "on-item": Suite(on_item.run),
    "subtasks": Suite(subtasks.run),
    "many-parents": Suite(many_parents.run, repeats=1),
    "sleepers": Suite(sleepers.run, repeats=1),
    "batches": Suite(batches.run, repeats=1),
    "reading": Suite(reading.run, repeats=1),
}
