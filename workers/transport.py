"""What lies under the provider's client: it bounds each answer, and gives each error the status that it stands for."""

import asyncio
import logging
import re
from dataclasses import replace
from functools import cache

import httpx2

from fanout_core import PauseTask, Provider

from .refusals import MAX_RESPONSE_BYTES, refusal_in
from .settings import Settings

# Every other item would be refused in the same way, so these pause the task until someone has put it right.
_ADVICE = {
    401: "check FANOUT_LLM_API_KEY",
    402: "add credit or raise the quota",
    404: "check FANOUT_LLM_URL and FANOUT_LLM_MODEL",
    405: "check FANOUT_LLM_URL",
} | dict.fromkeys(range(300, 400), "check FANOUT_LLM_URL")
_certificates = cache(httpx2.create_ssl_context)  # Loading these is the only part of a client that is slow to make.
_clients: dict[Settings, httpx2.AsyncClient] = {}

logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs every request's URL, which can hold a password.


def client_of(provider: Provider, settings: Settings) -> httpx2.AsyncClient:
    """A program may set the environment after it has imported the app, and so after the provider was declared."""
    if settings not in _clients:
        current = replace(provider, url=settings.llm_base_url, prices=settings.prices)
        _clients[settings] = current.async_client(transport=_Transport(settings))
    return _clients[settings]


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response, body = await self._exchange(request)
        status = response.status_code
        if refusal := refusal_in(status, body, self._settings):
            status, body = refusal.status_code, self._settings.without_secrets(body)
            if advice := _ADVICE.get(status):
                raise PauseTask(f"{refusal}: {advice}, then resume the task")
        headers = [each for each in response.headers.raw if not re.match(b"(?i)content-(encoding|length)", each[0])]
        return httpx2.Response(status, headers=headers, content=body)

    async def _exchange(self, request: httpx2.Request) -> tuple[httpx2.Response, bytes]:
        seconds, body = self._settings.llm_timeout, bytearray()
        try:
            # httpx would time each read alone, and some gateways send blank lines for as long as the model is stuck.
            async with (
                httpx2.AsyncClient(verify=_certificates(), timeout=httpx2.Timeout(None, connect=30)) as client,
                asyncio.timeout(seconds),
                client.stream("POST", request.url, content=request.content, headers=request.headers) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_RESPONSE_BYTES:
                        break
        except TimeoutError:
            raise httpx2.ReadTimeout(f"the LLM did not answer within {seconds:g} s (FANOUT_LLM_TIMEOUT)") from None
        except httpx2.RequestError as error:
            reason = self._settings.quote(error)
            raise type(error)(f"no answer from the LLM at {request.url.netloc.decode()}: {reason}") from None
        return response, bytes(body)
