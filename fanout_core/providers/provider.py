"""A provider, as an app declares it. httpx2 and the price list are imported only when a client is made."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from fanout_core.model import money
from fanout_core.model.errors import InvalidInput, PauseTask
from fanout_core.model.parsing import Rate
from fanout_core.providers.estimates import Estimates

if TYPE_CHECKING:
    import httpx2

    from fanout_core.providers.pools import Pools

_PRICE_NAMES = {"input", "output", "cached_input"}
_PROXY = re.compile(r"(?i)(?:https?|socks5h?)://[^/?#\s]+/?")
CONNECTION = ("proxy", "verify", "cert", "trust_env")  # The options of a client that say how to reach a provider.


class BadKey(PauseTask):
    """No header can hold it."""


@dataclass(frozen=True)
class Provider:
    """A limit whose calls Fanout makes, stores and prices. Give one of its clients to an SDK."""

    name: str
    tokens: Rate | None = None
    prices: Mapping[str, money.Amounts] = field(default_factory=dict)
    cache: float | None = None
    record: bool = True
    url: str | None = field(default=None, repr=False)
    api_key: str | Callable[[], str] | None = field(default=None, repr=False, compare=False)
    model: str | None = None
    fallback: "Provider | None" = None
    connection: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def client(self, **options: Any) -> "httpx2.Client":
        """An HTTP client for an SDK, or for any JSON API. Outside a handler it is an ordinary client.

        The options are those of `httpx2.Client`. Its timeout is ten minutes, and it follows redirects, though
        it takes no key and no body to another origin.
        """
        from fanout_core.providers.clients import Client

        return Client(self, options)

    def async_client(self, **options: Any) -> "httpx2.AsyncClient":
        """`client` for async code."""
        from fanout_core.providers.clients import AsyncClient

        return AsyncClient(self, options)

    @property
    def tokens_limit(self) -> str:
        """The name of the limit that holds its `tokens`."""
        return f"{self.name}_tokens"

    @property
    def routes(self) -> list["Provider"]:
        """Itself, and then each fallback."""
        return [self, *(self.fallback.routes if self.fallback else ())]

    @cached_property
    def estimates(self) -> Estimates:
        return Estimates()

    @cached_property
    def pools(self) -> "Pools":
        """The connections of its clients that have no options, of its batches, and of its calls as a fallback."""
        from fanout_core.providers.pools import Pools

        return Pools(dict(self.connection))

    def key(self) -> str | None:
        """One that is read from a file often ends in a newline, and an HTTP client quotes a header that it refuses."""
        key = ((self.api_key() if callable(self.api_key) else self.api_key) or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise BadKey(f"the `api_key` of the provider {self.name!r} has a line break, or is not plain ASCII")
        return key or None


def check_prices(given: object) -> dict[str, money.Amounts]:
    example = '{"model": {"input": 0.1, "output": 0.5}}'
    if not isinstance(given, Mapping):
        raise InvalidInput(f"prices must look like {example}, not {given!r:.60}", "prices")
    for model, price in given.items():
        if not (
            isinstance(model, str) and isinstance(price, Mapping) and {"input", "output"} <= {*price} <= _PRICE_NAMES
        ):
            raise InvalidInput(
                f"prices must look like {example}, with cached_input optional, and not {model!r:.60}: {price!r:.80}",
                "prices",
            )
    return {model: money.check_amounts(price, "prices") for model, price in given.items()}


def check_url(url: object) -> str:
    try:
        parts = urlsplit(url) if isinstance(url, str) else None
    except ValueError:
        parts = None
    if not (parts and parts.scheme in ("http", "https") and parts.hostname):
        raise InvalidInput(f"a provider's url must start with http:// or https:// and a host, not {url!r:.200}", "url")
    return str(url)


def check_connection(given: object) -> dict[str, Any]:
    if not (isinstance(given, Mapping) and {*given} <= {*CONNECTION}):  # It is not shown: a proxy may have a password.
        raise InvalidInput(f"connection must be a dict with any of {', '.join(CONNECTION)}", "connection")
    if isinstance(proxy := given.get("proxy"), str) and not _PROXY.fullmatch(proxy):  # httpx2's error would quote it.
        raise InvalidInput(
            "a proxy must look like http://user:password@host:8080, with any /, ? or # in its password percent-encoded",
            "connection",
        )
    return dict(given)


def check_fallback(fallback: object) -> Provider:
    if not isinstance(fallback, Provider):
        raise InvalidInput(f"fallback must be what app.provider returns, not {fallback!r:.60}", "fallback")
    if fallback.url is None and fallback.api_key is None:
        raise InvalidInput(
            f"the fallback {fallback.name!r} needs a `url`, an `api_key` or both, since it never gets the first key",
            "fallback",
        )
    return fallback
