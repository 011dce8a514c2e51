"""Anthropic's batch API: one request holds the whole batch, which takes no label."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from typing import Any

from fanout_core.model.calls import parse
from fanout_core.model.encoding import dumps
from fanout_core.model.response import HttpError
from fanout_core.providers.economy.protocol import Batch, Event, Line, Missing, Protocol, Unsure, request_of
from fanout_core.store.run.orders import Order

_BATCHES = "/v1/messages/batches"
_HEAD, _TAIL = b'{"requests":[', b"]}"
_LATEST = 3600  # Seconds after its order was sent, past which a batch is someone else's.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class Anthropic(Protocol):
    endpoints = ("/v1/messages",)
    headers = ("anthropic-version", "anthropic-beta", "anthropic-workspace-id", "anthropic-user-profile-id")
    most_weight = 100_000
    most_bytes = 256_000_000 - len(_HEAD + _TAIL)

    @staticmethod
    def sign(key: str) -> dict[str, str]:
        return {"x-api-key": key}

    @staticmethod
    def objection(fields: dict[str, Any]) -> str | None:
        if any(isinstance(each, dict) and each.get("authorization_token") for each in fields.get("mcp_servers") or ()):
            return "an MCP server's credential"
        if fields.get("max_tokens") == 0:
            return "a `max_tokens` of 0"
        if isinstance(policy := fields.get("billing_policy"), dict) and policy.get("bill_to") == "user_profile":
            return "a bill to a user's profile"
        return next((f"`{name}`" for name in ("speed", "fallbacks", "fallback_credit_token") if fields.get(name)), None)

    @staticmethod
    def line(endpoint: str, custom_id: str, body: str) -> str:
        return f',{{"custom_id":"{custom_id}","params":{body}}}'

    def order(self, order: Order, lines: Iterator[bytes], commit: Callable[[Any], None]) -> str:
        """Its note is the newest batch before it, so that finding it depends on no clock but the provider's."""
        newest = next(self.listing(_BATCHES, "after_id", limit=1), None)

        def content() -> Iterator[bytes]:
            yield _HEAD + next(lines)[1:]
            yield from lines
            commit({"id": newest and newest["id"], "at": _created(newest) if newest else 0})
            yield _TAIL

        headers = {"content-type": "application/json", "content-length": str(len(_HEAD + _TAIL) + order.bytes - 1)}
        return str(self.ask("POST", _BATCHES, headers=headers, content=content())["id"])

    def find(self, order: Order, others: set[str]) -> str | None:
        """Any later batch of the same size may be it. Only its results prove that, so until then it is left alone."""
        unsure = False
        for batch in takewhile(
            lambda each: each["id"] != order.note["id"] and _created(each) >= order.note["at"],
            self.listing(_BATCHES, "after_id", limit=1000),
        ):
            alike = sum(batch["request_counts"].values()) == order.calls and batch["id"] not in others
            if not alike or _created(batch) > (order.sent_at or 0) + _LATEST:
                continue
            if batch["processing_status"] != "ended":
                unsure = True
            elif self._holds(batch["id"], order):
                return str(batch["id"])
        if unsure:
            raise Unsure
        return None

    def _holds(self, batch: str, order: Order) -> bool:
        with suppress(Missing):  # Its owner has deleted it since the listing.
            first = next(self.results(f"{_BATCHES}/{batch}/results"), None)
            return bool(first and request_of(order, first.custom_id))
        return False

    def look(self, order: Order) -> Batch:
        status = self.ask("GET", f"{_BATCHES}/{order.batch}")["processing_status"]
        # Not its results_url, so that the key goes nowhere but to the provider's own address.
        return Batch(status == "ended", status == "canceling", paths=[f"{_BATCHES}/{order.batch}/results"])

    def cancel(self, order: Order) -> None:
        self.ask("POST", f"{_BATCHES}/{order.batch}/cancel")

    def read(self, result: dict[str, Any]) -> Line:
        name, outcome = result["custom_id"], result["result"]
        if outcome["type"] == "succeeded":
            return Line(name, 200, outcome["message"])
        if outcome["type"] == "errored":
            body = outcome["error"]
            return Line(name, _STATUSES.get(body.get("error", body).get("type"), 500), body, body.get("request_id"))
        return Line(name)

    def turned_away(self, error: HttpError) -> dict[int, Any]:
        place = re.match(r"requests\.(\d+)\.params", error.response.message)
        return {int(place[1]): parse(error.body)} if place and error.status == 400 else {}

    def clean(self, order: Order) -> None:
        if order.batch:
            self.delete(f"{_BATCHES}/{order.batch}")

    def events(self, whole: dict[str, Any]) -> Iterator[Event]:
        end = {name: value for name, value in whole.items() if name.startswith("stop_")}
        yield "message_start", {"message": whole | dict.fromkeys(end) | {"content": []}}
        for index, block in enumerate(whole.get("content") or ()):
            start, deltas = dict(block), []
            for name in ("text", "thinking", "signature"):
                if isinstance(block.get(name), str):
                    start[name] = ""
                    deltas.append({"type": f"{name}_delta", name: block[name]})
            if "input" in block:
                start["input"] = {}
                deltas.append({"type": "input_json_delta", "partial_json": dumps(block["input"])})
            yield "content_block_start", {"index": index, "content_block": start}
            yield from (("content_block_delta", {"index": index, "delta": delta}) for delta in deltas)
            yield "content_block_stop", {"index": index}
        yield "message_delta", {"delta": end, "usage": whole.get("usage")}
        yield "message_stop", {}


def _created(batch: dict[str, Any]) -> float:
    return datetime.fromisoformat(batch["created_at"]).timestamp()
