"""What may follow a redirect to another origin. httpx2 holds back only `Authorization`, but a key can be anywhere."""

from typing import Any

import httpx2

from fanout_core.model.errors import PauseTask

FIRST_URL = "fanout.first_url"  # An extension of a request, which its redirects inherit.
_HARMLESS = ("host", "accept", "accept-encoding", "accept-language", "range", "user-agent")


def guarded(options: dict[str, Any], *, awaits: bool) -> dict[str, Any]:
    """A client's options, with the guard as the last hook before each request."""
    hooks = options.get("event_hooks") or {}
    return options | {"event_hooks": {**hooks, "request": [*hooks.get("request", ()), _aguard if awaits else _guard]}}


def _guard(request: httpx2.Request) -> None:
    first, url = request.extensions.setdefault(FIRST_URL, request.url), request.url
    if (url.host, url.port) == (first.host, first.port) and url.scheme in (first.scheme, "https"):
        return
    if request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers:
        raise PauseTask(
            f"a request to {first.netloc.decode()} was redirected to {url.scheme}://{url.netloc.decode()}, and its "
            "body goes to no other origin; if that one is the provider's, make it the client's `base_url`"
        )
    for name in set(request.headers).difference(_HARMLESS):
        del request.headers[name]


async def _aguard(request: httpx2.Request) -> None:
    _guard(request)
