"""An item's call to the mock provider, and a bare asyncio script that makes the same calls.

`python -m benchmarks.drivers.calls URL CALLS AT_ONCE [sdk]` prints the script's seconds and its results as JSON.
"""

import asyncio
import json
import sys
import time
from functools import cache
from typing import TYPE_CHECKING
from urllib.request import ProxyHandler, build_opener

from benchmarks.drivers.protocol import Result, say

if TYPE_CHECKING:
    import aiohttp

_DIRECT = build_opener(ProxyHandler({}))


def call(url: str, n: int, tokens: int = 0) -> Result:
    with _DIRECT.open(f"{url}/call/{n}/{tokens}") as response:
        return dict(json.load(response))


async def call_async(url: str, n: int, tokens: int = 0) -> Result:
    async with _session().get(f"{url}/call/{n}/{tokens}") as response:
        return dict(await response.json())


@cache
def _session() -> "aiohttp.ClientSession":
    import aiohttp  # Celery's environment has no need of it.

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


async def _script(url: str, calls: int, at_once: int, with_sdk: bool) -> None:
    from benchmarks.drivers import chat

    numbers, results, sdk = iter(range(calls)), [], chat.async_client(url)

    async def keep_calling() -> None:
        for n in numbers:
            results.append({"n": await chat.ask_async(sdk, n)} if with_sdk else await call_async(url, n))

    async with _session(), sdk:
        started = time.perf_counter()
        await asyncio.gather(*(keep_calling() for _ in range(at_once)))
        say(json.dumps({"elapsed": time.perf_counter() - started, "results": results}))


if __name__ == "__main__":
    asyncio.run(_script(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), "sdk" in sys.argv))
