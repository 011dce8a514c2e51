"""The answers of a job with `batch` are stored with one of its items, and a later run may have other items.

So the others note which item holds them, and a run that has any of those takes over each answer that it asks for.
Answers to equal requests are `tied` to their batch, since only their order tells whose each is.
"""

from collections.abc import Sequence
from concurrent.futures import Future

from fanout_core.model import grading
from fanout_core.model.calls import Answer
from fanout_core.providers.waits import Awaiting
from fanout_core.runtime.futures import known
from fanout_core.runtime.run.run import Run
from fanout_core.store.run import calls


def note_holder(run: Run, tied: Sequence[str]) -> Future[None]:
    """An item whose own error may have come from an answer forgets them all instead, and so will ask afresh."""
    doubts = [each.position for each in run.claim.batch if each.error and grading.may_be_bad_value(each.error)]
    others = [each.position for each in run.claim.followers if each.position not in doubts]
    parts = len({each.error is None for each in run.claim.batch}) > 1  # Only some of its items will run again.
    return run.session.steps.then(run.claim, calls.note_holder, others, doubts, tied, parts)


def find_holders(run: Run) -> Future[list[int]]:
    members = [each.position for each in run.claim.batch if each.position in run.task.with_steps]
    found = run.session.steps.then(run.claim, calls.find_holders, members) if members else known([])
    return run.scope.timeout.stand_still(found)


async def take_over(run: Run, holders: Future[list[int]], name: str, waits: Awaiting) -> Answer | None:
    if not await waits.result(holders):
        return None
    taken = run.session.steps.then(run.claim, calls.take_over, holders.result(), name)
    text = await waits.result(run.scope.timeout.stand_still(taken))
    return None if text is None else Answer.load(text)
