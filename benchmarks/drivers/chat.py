"""Calls to the mock provider through the `openai` SDK."""

from decimal import Decimal
from typing import Any

from openai import AsyncOpenAI, DefaultAioHttpClient, OpenAI

# It is on the public price list, at this many dollars for each token that it reads.
MODEL, TOKEN_PRICE = "gpt-4.1-nano", Decimal("1e-7")
TOKENS = 1_000


def client(url: str, http_client: Any = None) -> OpenAI:
    return OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http_client, max_retries=0)


def async_client(url: str, http_client: Any = None) -> AsyncOpenAI:
    """Unless it is given a client, it uses aiohttp with no bound on connections, which is the SDK at its fastest."""
    if http_client is None:
        import httpx2

        http_client = DefaultAioHttpClient(limits=httpx2.Limits(max_connections=100_000), timeout=600)
    return AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http_client, max_retries=0)


def ask(sdk: OpenAI, n: int, tokens: int = TOKENS) -> int:
    return int(sdk.chat.completions.create(**_request(n, tokens)).choices[0].message.content)


async def ask_async(sdk: AsyncOpenAI, n: int, tokens: int = TOKENS) -> int:
    return int((await sdk.chat.completions.create(**_request(n, tokens))).choices[0].message.content)


def _request(n: int, tokens: int) -> dict[str, Any]:
    return {"model": MODEL, "messages": [{"role": "user", "content": f"{n}{' word' * tokens}"}]}
