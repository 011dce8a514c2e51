"""Holding one call to its task's budget."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

from fanout_core.model.errors import Interrupted, PauseTask
from fanout_core.providers import pricing, protocols
from fanout_core.providers.answers import RunAnswers
from fanout_core.providers.estimates import Estimate, Tokens
from fanout_core.providers.provider import Provider
from fanout_core.providers.request import Request
from fanout_core.providers.waits import Awaiting, pause
from fanout_core.runtime.run.run import Run
from fanout_core.store.run import calls

_NEEDS = 0.9  # The share of a call's estimate that must fit if it is the only call, so that a near miss is no miss.


def expected_usd(
    run: Run, provider: Provider, url: str, model: str, tokens: Tokens, batch: bool = False
) -> Decimal | None:
    """Raises PauseTask if a budget needs it, and it is unknown."""
    usd = pricing.expected_usd(provider, url, model, tokens, batch)
    if usd is None and "usd" in (run.task.budget_names or ()) and run.claim.counts_in_cap:
        raise PauseTask(
            f"its budget is in usd, and the model {model!r:.100} has no known price; give it one in the "
            f"`prices` of the provider {provider.name!r}, or use a budget in tokens"
        )
    return usd


def estimate_for(run: Run, provider: Provider, request: Request, model: str | None) -> Estimate:
    """A call that names no model is judged by those whose paths end as its does, but for an id."""
    kind = model or "/" + re.sub(r"/[^/]*\d[^/]*", "", request.path).rpartition("/")[2]
    return provider.estimates.get(run.job.name, kind if model or request.http.method == "POST" else None)


@asynccontextmanager
async def reserved(
    run: Run, provider: Provider, request: Request, url: str, model: str | None, waits: Awaiting
) -> AsyncIterator[None]:
    """Wait until the call's estimate fits beside the others in flight. The block must spend what the call did cost.

    Raises Interrupted if it can never fit, which has paused the task. Hooks are not held to the budget.
    """
    names = {"usd", "tokens"}.intersection(run.task.budget_names or ())
    may_cost = (model or request.http.method == "POST") and not protocols.is_free(request.path)
    if not (names and may_cost and run.claim.counts_in_cap):
        yield
        return
    estimate, number = estimate_for(run, provider, request, model), next(RunAnswers.of(run).numbers)
    call, asked, delay = object(), False, 0.01
    try:
        while True:
            has_turn = provider.estimates.take_turn(estimate, call)  # First, or the trial might end in between.
            tokens = estimate.of(request.size, protocols.most_output(request.fields))
            usd = (model and "usd" in names and expected_usd(run, provider, url, model, tokens)) or Decimal(0)
            if not (model and protocols.endpoint(request.path)):  # Its price may not be that of tokens of text.
                usd = max(usd, estimate.usd_of(request.size))
            if has_turn:
                if not (model or estimate.calls):  # For all that is known, it is free.
                    break
                amounts, needs = {"usd": usd, "tokens": Decimal(tokens.total)}, _NEEDS if estimate.calls else 0
                asked = True
                answer = run.session.steps.then(run.claim, calls.reserve, run.task.root, number, amounts, needs)
                if granted := await waits.result(run.scope.timeout.stand_still(answer)):
                    break
                if granted is False:
                    raise Interrupted
            await pause(run, waits, delay := min(2 * delay, 0.25))
        yield
        estimate.tried = True
    finally:
        if estimate.trial is call:
            estimate.trial = None
        if asked:
            run.session.steps.then(run.claim, calls.reserve, run.task.root, number, None, 0)
