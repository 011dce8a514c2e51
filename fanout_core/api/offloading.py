"""Calling the one, blocking client from asyncio: its statements run on a few threads, and its pauses on the loop."""

import asyncio
import math
import os
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar

from fanout_core.api.backend import Backend
from fanout_core.api.watching.feeds import Feed
from fanout_core.api.watching.polling import POLL, Pause

T = TypeVar("T")

_THREADS = 16
_SLICE = 0.002  # Seconds for which a thread gathers values. It ends with the read of a page, so memory stays flat.


async def call(fn: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Make a blocking call. With an async `connection`, it runs on that connection's loop, as SQLAlchemy requires."""
    arguments = tuple([await _collected(each) for each in arguments])
    options = {name: await _collected(each) for name, each in options.items()}
    # A caller who has an async connection has imported this, and no other needs greenlet.
    if extension := sys.modules.get("sqlalchemy.ext.asyncio"):
        given: Any = options.get("connection")
        if isinstance(given, extension.async_scoped_session):
            given = given()
        if isinstance(given, extension.AsyncSession | extension.AsyncConnection):
            result: T = await given.run_sync(lambda plain: fn(*arguments, **options | {"connection": plain}))
            return result
    return await _on_a_thread(partial(fn, *arguments, **options))


async def stream(backend: Backend, source: Iterator[T | Pause]) -> AsyncGenerator[T, None]:
    """The values of an iterator or a watch. All who pause for one task share its feed, and hold no thread."""
    feed: Feed | None = None
    heard = None
    with ExitStack() as subscription:
        while True:
            changed = feed.changed if feed else None  # Before the read, so that no change after it is missed.
            steps = await _on_a_thread(partial(_gather, source))
            if not steps:
                return
            for step in steps:
                if not isinstance(step, Pause):
                    yield step
                elif feed and changed and step.task == heard and not feed.reader.done():
                    await _sleep(feed, changed, step)
                else:
                    if step.task == heard:  # The app was closed, or the feed has failed.
                        await asyncio.sleep(min(step.seconds, POLL))
                    subscription.close()
                    feed = subscription.enter_context(backend.feeds.subscribed(heard := step.task))


async def _sleep(feed: Feed, changed: asyncio.Event, pause: Pause) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(pause.seconds if pause.seconds < math.inf else None):
            await changed.wait()
            while not (feed.reader.done() or pause.wanted(feed.recent[-1])):
                await feed.changed.wait()


def _gather(source: Iterator[T | Pause]) -> list[T | Pause]:
    steps, until = [], time.monotonic() + _SLICE
    for step in source:
        steps.append(step)
        if isinstance(step, Pause) or time.monotonic() > until:
            break
    return steps


async def _collected(value: Any) -> Any:
    return [each async for each in value] if isinstance(value, AsyncIterable) else value


async def _on_a_thread(fn: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_threads(os.getpid()).submit(copy_context().run, fn))


@cache
def _threads(_pid: int) -> ThreadPoolExecutor:
    """Not the loop's own executor, which a slow database would keep from the host's other work."""
    return ThreadPoolExecutor(_THREADS, "fanout-aio")
