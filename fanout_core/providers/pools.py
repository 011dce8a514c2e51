"""The connections behind a provider's clients.

httpx looks at every connection of a pool for each request, which takes most of a core with thousands in flight. So
there are many small pools, each inside an ordinary client.
"""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import httpx2

from fanout_core.providers.redirects import guarded

_POOL_SIZE = 4
_TIMEOUT = httpx2.Timeout(600, connect=10)  # A call that times out may be paid for all the same.


class Pools:
    """Any thread or event loop may use it. `options` are those of an httpx2 client."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options: dict[str, Any] = {"timeout": _TIMEOUT, "follow_redirects": True} | options
        if self.options.get("verify", True) is True and not options.get("cert"):
            self.options["verify"] = _ssl_context(options.get("trust_env", True))
        # By loop, or None for threads. A client is listed once for each request that it has room for.
        self._free: dict[asyncio.AbstractEventLoop | None, list[Any]] = {}

    @contextmanager
    def borrowed(self, loop: asyncio.AbstractEventLoop | None) -> Iterator[Any]:
        """A client with room for one more request: an async one for that loop, or a sync one for None."""
        if (free := self._free.get(loop)) is None:
            for closed in [each for each in list(self._free) if each and each.is_closed()]:
                self._free.pop(closed, None)
            free = self._free.setdefault(loop, [])
        try:
            client = free.pop()
        except IndexError:
            client = (httpx2.AsyncClient if loop else httpx2.Client)(**guarded(self.options, awaits=bool(loop)))
            free += [client] * (_POOL_SIZE - 1)
        try:
            yield client
        finally:
            free.append(client)

    def idle(self, loop: asyncio.AbstractEventLoop | None) -> set[Any]:
        """Give up that loop's clients, for the caller to close."""
        return set(self._free.pop(loop, ()))


@cache
def _ssl_context(trust_env: bool) -> ssl.SSLContext:
    """Making one takes longer than many calls."""
    return httpx2.create_ssl_context(trust_env=trust_env)
