"""What a batch API's module must offer, and the HTTP that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import httpx2

from fanout_core.model.calls import Answer
from fanout_core.model.encoding import dumps
from fanout_core.model.response import HttpError
from fanout_core.providers.provider import Provider
from fanout_core.providers.request import answer_to
from fanout_core.store.run.orders import Order

Event = tuple[str | None, Any]  # Of a stream: its name, if it has one, and its data.


class Line(NamedTuple):
    """One request's result. It has no status if it was never run, as when its batch expired."""

    custom_id: str
    status: int | None = None
    body: Any = None
    request_id: str | None = None


@dataclass
class Batch:
    """The provider's word on an order. One that is `cut_short` has expired, or was cancelled or turned away."""

    ended: bool
    cancelling: bool = False
    cut_short: bool = False
    full: bool = False  # It was turned away since the provider's queue had no room.
    refusal: str | None = None  # Why else it was turned away, if no line is to blame.
    bad_lines: dict[int, Any] = field(default_factory=dict)  # By place, from 0, the body of each one's 400.
    paths: list[str] = field(default_factory=list)  # Where its results are.


class Unsure(Exception):
    """The provider has a batch that may be this order's, and cannot say yet."""


class Protocol(ABC):
    """A batch API at a provider, for requests to one endpoint. Errors are HttpError, or httpx2's own."""

    endpoints: ClassVar[tuple[str, ...]]
    headers: ClassVar[tuple[str, ...]]  # Those of a request that its batch must have too. None is a credential.
    most_weight: ClassVar[int]
    most_bytes: ClassVar[int]
    shows_within: ClassVar[float] = 300.0  # Seconds that a batch is given to show in a listing.

    def __init__(self, provider: Provider, endpoint: str, headers: Mapping[str, str]) -> None:
        self.endpoint = endpoint
        self._pools = provider.pools
        self._base = httpx2.URL(provider.url or "")
        self._signed = httpx2.Request("GET", self._base, headers={**headers, **self.sign(provider.key() or "")})
        del self._signed.headers["host"]

    @staticmethod
    @abstractmethod
    def sign(key: str) -> dict[str, str]: ...

    @staticmethod
    @abstractmethod
    def objection(fields: dict[str, Any]) -> str | None:
        """What of a request's body cannot go in a batch, or could not be stored since it is a credential."""

    @staticmethod
    def weight(endpoint: str, fields: dict[str, Any]) -> int:
        return 1

    @staticmethod
    @abstractmethod
    def line(endpoint: str, custom_id: str, body: str) -> str:
        """A request as a batch holds it, with one character to part it from the next."""

    @abstractmethod
    def order(self, order: Order, lines: Iterator[bytes], commit: Callable[[Any], None]) -> str:
        """Make the batch, and return its id. Call `commit`, with the order's note, just before that may take effect."""

    @abstractmethod
    def find(self, order: Order, others: set[str]) -> str | None:
        """The id of the batch, if an `order` that was cut off did make one. `others` belong to other orders."""

    @abstractmethod
    def look(self, order: Order) -> Batch: ...

    @abstractmethod
    def cancel(self, order: Order) -> None: ...

    @abstractmethod
    def read(self, result: dict[str, Any]) -> Line: ...

    @abstractmethod
    def clean(self, order: Order) -> None:
        """Delete what the provider has of an order, which may never have become a batch."""

    @abstractmethod
    def events(self, whole: dict[str, Any]) -> Iterable[Event]:
        """The stream that would have brought this answer."""

    def turned_away(self, error: HttpError) -> dict[int, Any]:
        """The `bad_lines` for which `order` was refused."""
        return {}

    def results(self, path: str) -> Iterator[Line]:
        with self._open("GET", path) as response:
            rest = bytearray()
            # Not iter_lines, which also breaks at characters that JSON may hold.
            for chunk in response.iter_bytes():
                rest += chunk
                if b"\n" in chunk:
                    *whole, rest = rest.split(b"\n")
                    yield from (self.read(json.loads(text)) for text in whole if text.strip())
            if rest.strip():
                yield self.read(json.loads(rest))

    def answer(self, line: Line, *, streamed: bool = False) -> Answer:
        """A line as its own call would have been answered."""
        kind, text = "application/json", dumps(line.body)
        if streamed:
            kind, text = "text/event-stream", "".join(map(_event, self.events(line.body)))
        ids = dict.fromkeys(("x-request-id", "request-id"), line.request_id) if line.request_id else {}
        response = httpx2.Response(line.status or 500, headers={"content-type": kind, **ids}, content=text.encode())
        return answer_to(self._signed, response)

    def url(self, path: str) -> httpx2.URL:
        return self._base.copy_with(path=self._base.path.rstrip("/") + path)

    def ask(self, method: str, path: str, **options: Any) -> Any:
        with self._open(method, path, **options) as response:
            return json.loads(response.read() or "{}")

    def listing(self, path: str, cursor: str, **params: Any) -> Iterator[dict[str, Any]]:
        while True:
            page = self.ask("GET", path, params=params)
            yield from page["data"] or ()
            if not (page.get("has_more") and page["data"]):
                return
            params[cursor] = page["data"][-1]["id"]

    def delete(self, path: str) -> None:
        with suppress(Missing):
            self.ask("DELETE", path)

    @contextmanager
    def _open(
        self, method: str, path: str, params: Any = None, headers: Any = None, **options: Any
    ) -> Iterator[httpx2.Response]:
        url, headers = self.url(path).copy_merge_params(params or {}), {**self._signed.headers, **(headers or {})}
        options["follow_redirects"] = method == "GET"  # An order's body can be read only once.
        with self._pools.borrowed(None) as client, client.stream(method, url, headers=headers, **options) as response:
            if response.status_code >= 300:
                response.read()
                answer = answer_to(self._signed, response)
                raise (Missing if answer.status == 404 else HttpError)(answer.status, answer.headers, answer.body)
            yield response


class Missing(HttpError):
    """A 404."""


def custom_id(label: str, request: int) -> str:
    """Its length never varies, so a request's size in a batch is known beforehand."""
    return f"{label:0>32}-{request:016x}"


def request_of(order: Order, given: str) -> int | None:
    label, _, number = given.rpartition("-")
    return int(number, 16) if label == order.label else None


def _event(event: Event) -> str:
    name, data = event
    if name is None:
        return f"data: {data if isinstance(data, str) else dumps(data)}\n\n"
    return f"event: {name}\ndata: {dumps({'type': name} | data)}\n\n"
