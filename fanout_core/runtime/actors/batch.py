"""The child of a job with `batch`: one call for several items, each of which gets an outcome of its own."""

from collections.abc import Iterable, Mapping

from fanout_core.model.encoding import encode_result
from fanout_core.model.errors import Misuse
from fanout_core.model.states import Outcome
from fanout_core.runtime.actors.item_data import item_of, item_of_async
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.run import outcome
from fanout_core.runtime.run.run import Run
from fanout_core.telemetry import logs


def process(run: Run) -> None:
    claims = _members(run)
    items = [item_of(run, claim) for claim in claims]
    _conclude_each(run, claims, run.call(run.job.handler, items, run.job.context(run)))


async def process_async(run: Run) -> None:
    claims = _members(run)
    items = [await item_of_async(run, claim) for claim in claims]
    _conclude_each(run, claims, await run.job.handler(items, run.job.context(run)))


def one_each(returned: object, count: int) -> list[object]:
    """What a batch's handler returned, as a result or an exception for each of its items."""
    rule = "a batch's handler must return a result or an exception for each item, in order"
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        raise Misuse(f"{rule}; it returned {type(returned).__name__}, and not a list")
    results = list(returned)
    if len(results) != count:
        raise Misuse(f"{rule}; it returned {len(results):,} for {count:,}")
    return results


def _members(run: Run) -> list[Claim]:
    for claim in run.claim.followers:
        if claim.key is None:
            claim.conclude(Outcome.DROPPED)
    return [claim for claim in run.claim.batch if claim.key is not None]


def _conclude_each(run: Run, claims: list[Claim], returned: object) -> None:
    for claim, result in zip(claims, one_each(returned, len(claims)), strict=True):
        if not isinstance(result, BaseException):
            try:
                claim.conclude(Outcome.SUCCEEDED, encode_result(result, "the result"))
                continue
            except Misuse as error:
                result = error
        token = logs.subject.set(claim)
        outcome.record_error(claim, run.policy, run.job.permanent, result, False, run.notes)
        logs.subject.reset(token)
