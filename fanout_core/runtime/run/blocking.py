"""Running a coroutine on a thread, with no event loop. So one piece of code serves sync and async handlers."""

from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def block_on(future: Future[T]) -> T:
    return future.result()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only by blocking."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise AssertionError("a blocking call was suspended")
