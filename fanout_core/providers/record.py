"""What goes on record and in the ledger for an answer, whether it came at once or in a batch."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from fanout_core.model.calls import Answer
from fanout_core.model.encoding import storable
from fanout_core.model.money import Amounts
from fanout_core.providers.pricing import Cost

_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")


def of_call(
    provider: str, url: str, answer: Answer, cost: Cost, at: datetime, seconds: float, size: int, flags: dict[str, bool]
) -> dict[str, Any]:
    request_id = next((answer.headers[name] for name in _REQUEST_IDS if name in answer.headers), None)
    return {name: True for name, holds in flags.items() if holds} | {
        "provider": provider,
        "model": cost.model and storable(cost.model, 200),
        "tokens": cost.tokens and cost.tokens.total,
        "usd": None if cost.usd is None else f"{cost.usd.normalize():f}",
        "seconds": round(seconds, 3),
        "at": at.isoformat(timespec="microseconds"),
        "request_id": request_id and storable(request_id, 200),
        "url": storable(url, 2000),
        "status": answer.status,
        "bytes": size,
    }


def amounts(cost: Cost, *, priced: bool) -> Amounts:
    """`priced` says that the call must have a price, even if its answer gives no usage."""
    spent = {} if cost.usd is None else {"usd": cost.usd}
    if cost.usd is None and (cost.tokens or priced):
        spent["unpriced_calls"] = Decimal(1)
    if cost.tokens:
        spent["tokens"] = Decimal(cost.tokens.total)
    return spent
