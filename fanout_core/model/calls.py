"""A provider's answer as it is stored, and a call as it is on record."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from fanout_core.model.encoding import dumps

ANSWER_LIMIT = 64 * 1024 * 1024
REQUEST_LIMIT = 8 * 1024 * 1024  # Without the files that it holds.

_EVENT = re.compile(rb"(?s).+?(?:\r?\n\r?\n|\Z)")


@dataclass(frozen=True)
class Answer:
    """An HTTP response, read to its end and decompressed. The names of its headers are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def is_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    @cached_property
    def json(self) -> Any:
        """Its body's value, which for a stream is a list with each event's. It is None if the body is not JSON."""
        return [data for _, data in self.events() if data is not None] if self.is_stream else parse(self.body)

    def events(self) -> Iterator[tuple[bytes, Any]]:
        """Each event of a stream as it was sent, and the value of its data if that is JSON."""
        for event in _EVENT.findall(self.body):
            yield event, parse(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))

    def shown(self) -> Any:
        return as_text(self.body) if self.json is None else self.json

    def dump(self) -> str:
        try:
            body = {"text": self.body.decode()}
        except UnicodeDecodeError:
            body = {"base64": base64.b64encode(self.body).decode()}
        return dumps({"status": self.status, "headers": self.headers} | body)

    @classmethod
    def load(cls, text: str) -> "Answer":
        stored = json.loads(text)
        body = stored["text"].encode() if "text" in stored else base64.b64decode(stored["base64"])
        return cls(stored["status"], stored["headers"], body)


def parse(body: bytes) -> Any:
    """A body's value, or None if it is not JSON. NaN and the infinities, which JSON lacks, become None too."""
    try:
        return json.loads(body, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None


def as_text(body: bytes) -> str:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return left_out(len(body))


def left_out(size: int) -> str:
    return f"[{size:,} bytes left out]"


@dataclass(frozen=True)
class Call:
    """One call through a provider. `request` and `response` are the JSON bodies; a stream's is a list of its events.

    `usd` is None if the price is unknown, and `tokens` if the answer gave none. A call that was `reused` from another
    task cost nothing. One that is `discarded` was refused, could not be used, or was asked afresh.
    """

    provider: str
    model: str | None
    request: Any
    response: Any
    tokens: int | None
    usd: Decimal | None
    seconds: float
    at: datetime
    request_id: str | None
    reused: bool
    discarded: bool
    url: str
    status: int
    task_id: str
    key: str | None  # Its item's, or None for a listing or a hook.

    def as_dict(self) -> dict[str, Any]:
        """The call as JSON values, with its time in ISO 8601 and its cost as a string."""
        return vars(self) | {"usd": None if self.usd is None else f"{self.usd:f}", "at": self.at.isoformat()}
