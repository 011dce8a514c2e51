"""One call through a provider. It is a step, named after the provider and keyed by its request."""

import asyncio
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any

import httpx2

from fanout_core.model import grading
from fanout_core.model.calls import ANSWER_LIMIT, Answer
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import Interrupted, Misuse, Parked
from fanout_core.providers import batches, polls, pricing, protocols, record
from fanout_core.providers.answers import Given, RunAnswers, times_discarded
from fanout_core.providers.economy import deferring
from fanout_core.providers.estimates import Tokens
from fanout_core.providers.pools import Pools
from fanout_core.providers.provider import Provider
from fanout_core.providers.request import Request, for_storing, holds_credential
from fanout_core.providers.sending import Reply, Sender, error_in, note_work
from fanout_core.providers.waits import Awaiting
from fanout_core.runtime.futures import known
from fanout_core.runtime.run.blocking import finish
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.steps import Step, stored_name
from fanout_core.store.run.claims import MANAGER, ON_ITEM, ON_PAUSE
from fanout_core.store.run.steps import MARK, Found


class ProviderCall:
    seconds = 0.0

    def __init__(
        self, run: Run, provider: Provider, http: httpx2.Request, pools: Pools, options: dict[str, Any], waits: Awaiting
    ) -> None:
        self._run = run
        self._provider = provider
        self._request = Request(http)
        self._waits = waits
        self._sender = Sender(run, provider, self._request, pools, options, waits)
        self._steps = [call for call in run.scope.enclosing() if call.kind == "step"]
        can_wait = run.task.economy and self._request.asks_a_model and not self._request.is_form
        self._round = deferring.Round.of(run) if can_wait else None

    def take(self) -> Answer:
        while True:
            with self._step() as step:
                if asyncio._get_running_loop() is not None:
                    raise Misuse(
                        "in async code, use an async SDK with the async_client() of the provider "
                        f"{self._provider.name!r}, since its client() would block other items"
                    )
                if answer := self._give(step, step.take(lambda: finish(self._fetch(step)))):
                    return answer

    async def take_async(self) -> Answer:
        while True:
            with self._step() as step:
                if answer := self._give(step, await step.take_async(partial(self._fetch, step))):
                    return answer

    @contextmanager
    def _step(self) -> Iterator["_CallStep"]:
        """An SDK would retry an Exception, or disguise it. So an error ends the run, and Interrupted unwinds it."""
        run, answers = self._run, RunAnswers.of(self._run)
        # A step that is replayed makes no calls, so those inside it are numbered apart from the others.
        identity = "".join([self._provider.name, self._request.digest, *(step.stored_as for step in self._steps)])
        if run.claim.position == ON_PAUSE:
            identity += run.claim.data
        number, step = answers.take_number(identity), None
        try:
            names = [self._provider.name, *(each.name for each in self._steps)]
            step = _CallStep(run, self._provider, self._request, identity, number, names)
            with self._round.calling(run, step.name) if self._round else nullcontext():
                yield step
        except Parked as error:
            run.end_with(error)
            raise
        except (Exception, Interrupted) as error:
            run.end_with(error)
            raise Interrupted from error
        finally:
            if not (step and (step.is_stored or step.goes_on or run.notes.lacks_answer)):
                answers.give_number_back(identity, number)
            if step:
                step.end_if_unused()

    async def _fetch(self, step: "_CallStep") -> Reply:
        """The item has no answer of its own, so look for an earlier task's, and only then ask."""
        run, request, answers = self._run, self._request, RunAnswers.of(self._run)
        refreshed = any(name in each.refreshed for each in run.claim.batch for name in step.refreshed_by)
        afresh = refreshed or not set(step.refreshed_by).isdisjoint(run.task.refresh or ())
        if reusable := step.replays and not times_discarded(run, step.name):
            if run.job.batch and not refreshed:
                answers.holders = answers.holders or batches.find_holders(run)
                if taken := await batches.take_over(run, answers.holders, step.name, self._waits):
                    step.is_stored = True
                    return self._reused(taken, on_record=True)
            for name, cache in (
                (f"{step.name}{MARK}inherited", None),
                (step.name, None if afresh else self._provider.cache),
            ):
                if name != step.name or cache:
                    found = run.scope.timeout.stand_still(run.session.steps.load(run.claim, name, cache))
                    if (text := (await self._waits.result(found)).value) is not None:
                        answer = Answer.load(text)
                        step.is_stored = is_stale = step.is_outdated(answer)
                        return self._reused(answer, on_record=is_stale)
        if self._round:
            if refusal := await self._round.refusal(run, step.name, self._waits):
                return self._refused(refusal)
            shared = reusable and not afresh
            left = deferring.request_for(run, self._provider, request, step.name, step.refreshed_by, shared)
            await self._round.defer(run, left, self._waits)
        reply = await self._sender.send()
        self.seconds = reply.seconds
        return reply

    def _reused(self, answer: Answer, on_record: bool) -> Reply:
        request, model = self._request, protocols.summary(answer).get("model")
        note_work(self._run, request, request.model, answer)
        cost = pricing.Cost(model if isinstance(model, str) else request.model, Tokens(0, 0), Decimal(0))
        return Reply(self._provider, request.http, answer, cost, datetime.now(UTC), reused=True, on_record=on_record)

    def _refused(self, answer: Answer) -> Reply:
        """As when it is sent: a refusal for good is the SDK's to raise, and any other error ends the run."""
        error = error_in(self._request.path, answer)
        if error and (answer.status < 400 or grading.grade(error).kind != "permanent"):
            raise error
        cost = pricing.Cost(None, None, None)
        return Reply(self._provider, self._request.http, answer, cost, datetime.now(UTC), on_record=True)

    def _give(self, step: "_CallStep", answer: Answer) -> Answer | None:
        """None for an old "pending", which is passed over for the next answer to the same request.

        An item that has slept gets its own again, since its loop must go through the same turns to find its next sleep.
        """
        if step.is_stored:
            run, answers = self._run, RunAnswers.of(self._run)
            if step.is_outdated(answer) and (step.reply.reused if step.reply else not answers.has_slept(run)):
                return None
            look_up = self._request.digest if polls.is_look_up(self._request, answer) else None
            pending = polls.is_pending(self._request, answer)
            given = Given(step.name, answer.body, step.reply is None, look_up, pending, self._steps)
            answers.note(run, self._request.digest, given)
        return protocols.without_usage(answer) if self._request.with_usage and answer.is_stream else answer


class _CallStep(Step):
    """Its function gives a Reply, and it gives the Answer."""

    _of_handler = False
    _begun = False
    is_stored = False  # A later run finds its answer.
    reply: Reply | None = None

    def __init__(
        self, run: Run, provider: Provider, request: Request, identity: str, number: int, refreshed_by: list[str]
    ) -> None:
        super().__init__(run, provider.name, [identity, number], None, None)
        self._identity, self._number = identity, number
        self._provider = provider
        self._request = request
        self.name = self._stored_as
        self.refreshed_by = refreshed_by
        # A listing must see what is new, and one run of on_item serves many items.
        self.replays = run.claim.position not in (MANAGER, ON_ITEM)

    @property
    def goes_on(self) -> bool:
        """Its caller was cancelled, and it may yet be stored."""
        return self._alone is not None

    def is_outdated(self, answer: Answer) -> bool:
        """Whether it is a "pending" of a request that is made again. If nobody waits, that may be a record's status."""
        if not polls.is_pending(self._request, answer):
            return False
        after = stored_name(self._provider.name, [self._identity, self._number + 1])
        earlier = self._run.claim.earlier_steps or {}
        return self._number > 1 or after in earlier or f"{after}{MARK}inherited" in earlier

    def end_if_unused(self) -> None:
        if not self._begun:
            self._end_unless_storing()

    def _load(self) -> Future[Found]:
        self._begun = True
        return super()._load() if self.replays else known(Found(None))

    def _save(self, value: Reply) -> Future[str | None]:
        run, reply, answer = self._run, value, value.answer
        if reply.on_record:
            self.reply = reply
            return known("null")
        kept = len(answer.body) <= ANSWER_LIMIT and not holds_credential(answer)
        self.reply, self.is_stored = reply, kept and self.replays and answer.status < 300
        recorded = self._provider.record and reply.provider.record
        text = for_storing(answer, reply.sent) if kept and (recorded or self.is_stored) else "null"
        request = self._request.for_record(reply.sent) if recorded else None
        flags = {"reused": reply.reused, "discarded": answer.status >= 400, "private": not recorded}
        flags["could_wait"] = deferring.could_wait(run, self._request)
        url, size = str(reply.sent.url), len(text) + len(request or "")
        call = record.of_call(reply.provider.name, url, answer, reply.cost, reply.at, reply.seconds, size, flags)
        call["refreshed_by"] = [*self.refreshed_by, reply.provider.name]
        cache = self._provider.cache if self.is_stored and not reply.reused else None
        run.caches |= cache is not None
        name = self.name if self.is_stored else f"{self.name}{MARK}{uuid.uuid4()}"
        return run.session.steps.save(run.claim, name, text, cache, call=(dumps(call), request))

    def _found(self, found: Found) -> str | None:
        self._run.caches |= found.value is not None and self._provider.cache is not None
        return super()._found(found)

    def _decoded(self, text: str | None) -> Answer:
        if text is None:
            raise Interrupted
        self.is_stored |= self.reply is None
        return self.reply.answer if self.reply else Answer.load(text)
