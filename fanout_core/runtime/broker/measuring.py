"""Counting settled runs, a set at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from dramatiq import Broker

from fanout_core.model.states import Outcome
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.policy import policy_of
from fanout_core.store.operation.workers import WorkerInfo
from fanout_core.telemetry.tally import HANDLER, LIMIT_WAIT, OUTCOMES, QUEUE_WAIT, RETRIES, SETTLE, Labels, Tally


def start_at_zero(tally: Tally, broker: Broker, info: WorkerInfo) -> None:
    """Create every series that the worker can raise. Prometheus sees no increase in a series' first sample."""
    for actor in broker.actors.values():
        if actor.queue_name in info.queues and not policy_of(actor).control:
            labels = _labels(actor.queue_name, actor.actor_name)
            _count_outcomes(tally, labels, [])
            tally.observe(HANDLER, labels, [])
    for queue in info.queues:
        tally.observe(QUEUE_WAIT, (queue,), [])
    for declared in info.declarations:
        if declared.kind == "limit":
            tally.observe(LIMIT_WAIT, (declared.name,), [])
    tally.observe(SETTLE, (), [])


def record_killed(tally: Tally, broker: Broker, actor_name: str, outcome: Outcome) -> None:
    """Count a run that its supervisor ended, and that its process therefore never reported."""
    actor = broker.get_actor(actor_name)
    if not policy_of(actor).control:
        _count_outcomes(tally, _labels(actor.queue_name, actor_name), [outcome])


def record(tally: Tally, settled: list[Claim]) -> None:
    """Add the runs of children and ordinary actors to the metrics."""
    groups: defaultdict[tuple[str, str], list[Claim]] = defaultdict(list)
    for claim in settled:
        if claim.started_at and claim.counts_in_cap:
            groups[claim.queue_name, claim.actor_name].append(claim)

    for (queue, actor), runs in groups.items():
        labels = _labels(queue, actor)
        tally.observe(HANDLER, labels, [run.ended_at - run.started_at for run in runs])
        tally.observe(QUEUE_WAIT, (queue,), [max(run.waited, 0) for run in runs])
        _count_outcomes(tally, labels, (run.settlement.outcome for run in runs if run.settlement))


def _labels(queue: str, actor_name: str) -> Labels:
    return queue, actor_name.removesuffix(".child")


def _count_outcomes(tally: Tally, labels: Labels, outcomes: Iterable[Outcome]) -> None:
    counts = Counter(outcomes)
    tally.count(RETRIES, labels, counts[Outcome.RETRY] + counts[Outcome.PROBED])
    for outcome in (Outcome.SUCCEEDED, Outcome.FAILED):
        tally.count(OUTCOMES, (*labels, str(outcome)), counts[outcome])
