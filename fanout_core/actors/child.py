"""The child: run the handler on one claimed item, with no transaction open."""

from fanout_core.actors.run import Run
from fanout_core.api.context import Context, encode_result
from fanout_core.vocabulary.states import Verdict
from fanout_core.vocabulary.values import Item


def process(run: Run) -> None:
    claim = run.claim
    if claim.key is None:
        claim.conclude(Verdict.DROPPED)
        return
    result = run.call(run.job.handler, Item(claim.key, claim.data), Context(run))
    claim.conclude(Verdict.SUCCEEDED, encode_result(result, "the result"))
