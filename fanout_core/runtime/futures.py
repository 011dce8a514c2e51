"""The futures by which a process's threads answer its handlers."""

from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def known(value: T) -> Future[T]:
    """A future that has its value already."""
    answer: Future[T] = Future()
    answer.set_result(value)
    return answer


def pending() -> Future[Any]:
    """A future that asyncio cannot cancel under the thread that is to answer it."""
    answer: Future[Any] = Future()
    answer.set_running_or_notify_cancel()
    return answer
