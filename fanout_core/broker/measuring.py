"""Counting settled runs, a set at a time."""

from collections import Counter, defaultdict

from fanout_core.broker.claim import Claim
from fanout_core.telemetry.tally import HANDLER, OUTCOMES, QUEUE_WAIT, RETRIES, Tally
from fanout_core.vocabulary.states import Verdict


def record(tally: Tally, settled: list[Claim]) -> dict[str, float]:
    """Add the runs of children and ordinary actors to the metrics. Returns each queue's mean duration in seconds."""
    groups: defaultdict[tuple[str, str], list[Claim]] = defaultdict(list)
    for claim in settled:
        if claim.started_at and claim.takes_slot:
            groups[claim.queue_name, claim.actor_name].append(claim)

    durations: defaultdict[str, list[float]] = defaultdict(list)
    for (queue, actor), runs in groups.items():
        labels = (queue, actor.removesuffix(".child"))
        seconds = [run.ended_at - run.started_at for run in runs]
        durations[queue] += seconds
        tally.observe(HANDLER, labels, seconds)
        tally.observe(QUEUE_WAIT, (queue,), [max(run.waited, 0) for run in runs])
        verdicts = Counter(run.outcome.verdict for run in runs if run.outcome)
        tally.count(RETRIES, labels, verdicts[Verdict.RETRY])
        for verdict in (Verdict.SUCCEEDED, Verdict.FAILED):
            tally.count(OUTCOMES, (*labels, str(verdict)), verdicts[verdict])
    return {queue: sum(seconds) / len(seconds) for queue, seconds in durations.items()}
