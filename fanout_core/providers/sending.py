"""Getting a request answered: under the budget and the limits, through 429s and outages, or by a fallback."""

import json
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import httpx2

from fanout_core.model import grading
from fanout_core.model.calls import Answer
from fanout_core.model.conversion import digest
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import Held
from fanout_core.model.response import HttpError
from fanout_core.providers import budget, polls, pricing, protocols, record
from fanout_core.providers.answers import RunAnswers
from fanout_core.providers.estimates import Tokens
from fanout_core.providers.pools import Pools
from fanout_core.providers.provider import Provider
from fanout_core.providers.request import Request, answer_to
from fanout_core.providers.waits import Awaiting, pause
from fanout_core.runtime.limits.outage import LONG_WAIT
from fanout_core.runtime.run import spending
from fanout_core.runtime.run.limit_block import Grant, LimitBlock
from fanout_core.runtime.run.outcome import MAX_DEFERRALS
from fanout_core.runtime.run.run import Run
from fanout_core.telemetry import tally

TRIES = 3  # For an error that may be the item's fault, as the SDKs have it. The next costs the item a retry.
_ALL_HELD = 0.25  # Seconds between looks while a provider and all its fallbacks are held.


@dataclass
class Reply:
    """An answer, with what goes on record beside it."""

    provider: Provider
    sent: httpx2.Request
    answer: Answer
    cost: pricing.Cost
    at: datetime
    seconds: float = 0
    reused: bool = False
    on_record: bool = False


class Sender:
    """`pools` and `options` are those of the client that the SDK called."""

    def __init__(
        self, run: Run, provider: Provider, request: Request, pools: Pools, options: dict[str, Any], waits: Awaiting
    ) -> None:
        self._run = run
        self._own = provider
        self._request = request
        self._pools = pools
        self._options = options
        self._waits = waits
        self._reply: Reply | None = None
        self._blameless = False

    async def send(self) -> Reply:
        """A refusal for good, such as a 400, is a reply too. Any other error that it raises must end the run."""
        run, routes = self._run, self._own.routes
        turn = refusals = 0
        faults: Counter[str] = Counter()
        final: Exception | None = None  # It ends the call, unless a fallback answers in this round.
        while True:  # After an error, the limit has the next try wait for its time.
            provider, is_last = routes[turn], turn == len(routes) - 1
            turn = (turn + 1) % len(routes)
            try:
                return await self._try(provider)
            except Held:
                if is_last and not final:
                    await pause(run, self._waits, _ALL_HELD)
            except (HttpError, httpx2.TransportError) as error:
                grade = grading.grade(error)
                if grade.status in run.job.catalog.limits[provider.name].pause_on:
                    raise
                if grade.kind == "permanent" and self._reply and self._reply.answer.status >= 400:
                    return self._reply
                if grade.kind == "permanent" or not run.job.patient:
                    raise
                if grade.kind == "throttled" and (refusals := refusals + 1) < MAX_DEFERRALS:
                    if (grade.retry_after or 0) <= LONG_WAIT:
                        turn = routes.index(provider) if final else 0
                        continue
                elif not self._blameless:
                    faults[provider.name] += 1
                    # After a timeout the provider may still be at work, and a probe has waited for its turn.
                    at_once = isinstance(error, httpx2.ReadTimeout) or (is_last and run.notes.probed)
                    if at_once or faults[provider.name] == TRIES:
                        final = error
            if is_last and final:
                raise final

    async def _try(self, provider: Provider) -> Reply:
        run, request, own = self._run, self._request, provider is self._own
        self._reply, self._blameless = None, False
        sent = request.to_own() if own else request.to_fallback(self._own, provider)
        model = request.model and (request.model if own else provider.model or request.model)
        site = protocols.site(str(sent.url))
        async with budget.reserved(run, provider, request, site, model, self._waits):
            block = LimitBlock(run, self._costs(provider, model), unless_held=self._own.fallback is not None)
            try:
                async with self._waits.inside(block) as grant:
                    at, began = datetime.now(UTC), time.monotonic()
                    answer = answer_to(sent, await self._exchange(provider, sent))
                    cost = self._cost(provider, site, model, answer)
                    self._reply = reply = Reply(provider, sent, answer, cost, at, time.monotonic() - began)
                    error = error_in(request.path, answer)
                    if cost.tokens or not error:
                        self._count(reply, model, grant)
                    elif provider.tokens and answer.status >= 500:
                        grant.correct(provider.tokens_limit, 0)
                    if error:
                        raise error
            finally:
                self._blameless = block.blameless
        return reply

    def _costs(self, provider: Provider, model: str | None) -> dict[str, float]:
        if not provider.tokens:
            return {provider.name: 1}
        most = protocols.most_output(self._request.fields)
        estimate = budget.estimate_for(self._run, provider, self._request, model)
        tokens = estimate.of(self._request.size, most)
        # Providers count the most that may be written until they know better. With no such bound they count the output
        # as it ends, so a guess at it would only hold the first calls back and let later ones surge.
        output = most or (tokens.output if estimate.calls else 0)
        cost = min(tokens.input + output, provider.tokens.amount)  # A guess must not fail an item.
        return {provider.name: 1, provider.tokens_limit: cost if model else 0}

    async def _exchange(self, provider: Provider, sent: httpx2.Request) -> httpx2.Response:
        if stand_in := self._run.job.catalog.stand_in:
            response: httpx2.Response = stand_in(sent)
            return response
        if provider is self._own:
            return await self._waits.send(self._pools, sent, self._options)
        return await self._waits.send(provider.pools, sent, {})

    def _cost(self, provider: Provider, site: str, model: str | None, answer: Answer) -> pricing.Cost:
        counts, model = note_work(self._run, self._request, model, answer)
        if not counts:
            return pricing.Cost(None, None, None)
        summary = protocols.summary(answer)
        cost = pricing.cost_of(provider, site, model, summary, batch=summary.get("object") == "batch")
        if cost.tokens is None and model and answer.status < 300:
            return cost._replace(usd=pricing.by_length(provider, site, model, self._request.fields, summary))
        return cost

    def _count(self, reply: Reply, asked_model: str | None, grant: Grant) -> None:
        """Spend what the answer says that it cost, whether or not it can be used."""
        run, provider, (model, tokens, usd) = self._run, reply.provider, reply.cost
        request = self._request
        priced = request.asks_a_model and (tokens is not None or not polls.is_under_way(reply.answer))
        amounts = record.amounts(reply.cost, priced=priced)
        if tokens or usd:
            estimate = budget.estimate_for(run, provider, request, asked_model)
            provider.estimates.learn(estimate, request.size, tokens or Tokens(0, 0), usd)
        if tokens and provider.tokens:
            grant.correct(provider.tokens_limit, tokens.total)
        if amounts:
            spending.spend(run, amounts)
        tally.count_call(run.session.host.tally, provider.name, asked_model or model, tokens, usd, reply.seconds)


def note_work(run: Run, request: Request, model: str | None, answer: Answer) -> tuple[bool, str | None]:
    """Whether the answer's usage is yet to be counted, and the model that was asked for it.

    Each read of an object repeats its usage. That counts once, and only if the item made it and learnt no usage then.
    """
    answers, summary = RunAnswers.of(run), protocols.summary(answer)
    if not isinstance(its_id := summary.get("id"), str):
        return True, model
    if polls.reads(request, answer, its_id):
        owed = summary.get("usage") and not polls.is_under_way(answer) and answers.recall(run, f"owes {digest(its_id)}")
        return bool(owed and answers.remember(run, f"paid {digest(its_id)}")), json.loads(owed or "null")
    if not summary.get("usage"):
        answers.remember(run, f"owes {digest(its_id)}", model)
    return True, model


def error_in(path: str, answer: Answer) -> Exception | None:
    if answer.status >= 400:
        return HttpError(answer.status, answer.headers, answer.body)
    if error := protocols.error_in(path, answer):
        code = error.get("code")
        status = code if type(code) is int and 400 <= code < 600 else answer.status
        return HttpError(status, answer.headers, dumps({"error": error}).encode())
    if protocols.broke_off(path, answer):
        return httpx2.RemoteProtocolError("the answer's stream broke off before its end")
    return None
