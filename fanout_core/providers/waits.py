"""The ways in which a call waits. With these, one coroutine makes a call for both threads and event loops."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import httpx2

from fanout_core.model.errors import Interrupted
from fanout_core.providers.pools import Pools
from fanout_core.runtime.run.limit_block import Grant, LimitBlock
from fanout_core.runtime.run.run import Run

T = TypeVar("T")


class Awaiting:
    async def result(self, future: Future[T]) -> T:
        return future.result() if future.done() else await asyncio.wrap_future(future)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def inside(self, block: LimitBlock) -> AbstractAsyncContextManager[Grant]:
        return block

    async def send(self, pools: Pools, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        with pools.borrowed(asyncio.get_running_loop()) as client:
            response: httpx2.Response = await client.send(request, **options)
        return response


class Blocking(Awaiting):
    """It never suspends, so `finish` can run its coroutine with no loop."""

    def __init__(self, run: Run) -> None:
        self._timeout = run.scope.timeout

    async def result(self, future: Future[T]) -> T:
        return future.result()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @asynccontextmanager
    async def inside(self, block: LimitBlock) -> AsyncIterator[Grant]:
        with block as grant:
            yield grant

    async def send(self, pools: Pools, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        with pools.borrowed(None) as client:
            response: httpx2.Response = self._timeout.call(partial(client.send, request, **options))
        return response


async def pause(run: Run, waits: Awaiting, seconds: float) -> None:
    """Let time pass that is no part of the run's timeout. Raises Interrupted if the run should end meanwhile."""
    until = time.monotonic() + seconds
    run.scope.timeout.pause(1)
    try:
        while not (run.scope.closed or run.claim.must_stop(run.session.host.shared.draining)):
            if (left := until - time.monotonic()) <= 0:
                return
            await waits.sleep(min(left, 0.25))
        raise Interrupted
    finally:
        run.scope.timeout.pause(-1)
