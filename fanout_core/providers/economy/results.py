"""Storing a batch's lines, each as its own call's answer would have been."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from fanout_core.model import grading, money
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import Interrupted
from fanout_core.providers import pricing, protocols, record
from fanout_core.providers.economy.kinds import Kind
from fanout_core.providers.economy.protocol import Line, Protocol, custom_id, request_of
from fanout_core.providers.provider import Provider
from fanout_core.providers.sending import TRIES, error_in
from fanout_core.runtime.run.run import Run
from fanout_core.store.run import orders
from fanout_core.telemetry import tally

_NO_LINE = {"error": {"message": "the provider's batch ended with no result for this request"}}


class Results:
    """Those of one order. Storing one twice does nothing."""

    pauses: str | None = None  # Why the task should pause, if a line says that the account is at fault.

    def __init__(self, run: Run, provider: Provider, api: Protocol, order: orders.Order) -> None:
        self._run = run
        self._provider = provider
        self._api = api
        self._order = order
        self._kind = Kind.load(order.kind)
        self._url = str(api.url(api.endpoint).copy_with(query=None, username=None, password=None))
        self._site = protocols.site(self._url)
        self._at = datetime.fromtimestamp(order.sent_at, UTC) if order.sent_at else datetime.now(UTC)

    def store(self, lines: Iterable[Line]) -> None:
        page: dict[int, Line] = {}
        size = 0
        for line in lines:
            if request := request_of(self._order, line.custom_id):
                page[request] = line
                size += len(dumps(line.body))
            if len(page) == orders.PAGE or size > orders.PAGE_BYTES // 2:
                self._store_page(page)
                page, size = {}, 0
        self._store_page(page)

    def refuse(self, bad_lines: dict[int, Any]) -> None:
        """These places in the batch are why it was turned away."""
        requests = orders.open_requests(self._run.session.db, self._order, None) if bad_lines else []
        if len(requests) == self._order.calls:  # Or that was done before, and the places have shifted.
            bad = {request: bad_lines[place] for place, request in enumerate(requests) if place in bad_lines}
            self._store_page({request: Line("", 400, body) for request, body in bad.items()})

    def store_missing(self, *, at_fault: bool) -> None:
        """Deal with the requests that have had no line."""
        status = 500 if at_fault else None
        while requests := orders.open_requests(self._run.session.db, self._order):
            self.store(Line(custom_id(self._order.label, request), status, _NO_LINE) for request in requests)

    def _store_page(self, page: dict[int, Line]) -> None:
        run, provider, db = self._run, self._provider, self._run.session.db
        if run.session.host.shared.draining:
            raise Interrupted
        if not (known := page and orders.about(db, self._order, list(page))):
            return
        judged = [self._judge(request, page[request], about) for request, about in known.items()]
        stored = orders.answer(db, self._order, [result for result, _ in judged])
        for result, cost in judged:
            if cost and result.request in stored:
                about, model = known[result.request], self._kind.model
                tally.count_call(run.session.host.tally, provider.name, model, cost.tokens, cost.usd, None)
                if cost.tokens:
                    provider.estimates.learn(provider.estimates.get(about["job"], model), about["size"], cost.tokens)

    def _judge(self, request: int, line: Line, about: dict[str, Any]) -> tuple[orders.Result, pricing.Cost | None]:
        """Returns its cost too, if it was paid for."""
        if line.status is None:
            return orders.Result(request, "again"), None
        answer = self._api.answer(line)
        cost = pricing.cost_of(self._provider, self._site, self._kind.model, protocols.summary(answer), batch=True)
        error = error_in(self._api.endpoint, answer)
        verdict = self._verdict(error, about["faults"]) if error else "answered"
        paid = cost if cost.tokens or not error else None
        if verdict in ("again", "fault") and not paid:
            return orders.Result(request, verdict), None
        if about["stream"] and not error:
            answer = self._api.answer(line, streamed=True)
        text = answer.dump()
        flags = {"discarded": bool(error), "private": about["shown"] is None}
        size = len(text) + (about["shown"] or 0)
        call = record.of_call(self._provider.name, self._url, answer, cost, self._at, self._order.age, size, flags)
        amounts = paid and json.dumps(money.as_text(record.amounts(paid, priced=True)))
        return orders.Result(request, verdict, text, dumps(call | {"batch": self._order.batch}), amounts), paid

    def _verdict(self, error: Exception, faults: int) -> orders.Verdict:
        grade = grading.grade(error)
        if grade.spent or grade.status in self._run.job.catalog.limits[self._provider.name].pause_on:
            self.pauses = f"a call in a batch got {error}"
            return "again"
        if grade.kind == "throttled" or grade.general:
            return "again"
        return "refused" if grade.kind == "permanent" or faults + 1 >= TRIES else "fault"
