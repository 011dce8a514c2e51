"""A run's place in a limit's line."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fanout_core.actors.timer import Timer
from fanout_core.broker.claim import Claim
from fanout_core.broker.session import Session
from fanout_core.telemetry.tally import LIMIT_WAIT
from fanout_core.vocabulary.errors import Interrupted


class Permit:
    """It stays in `unreleased` until it is released. `holder` is the asyncio task that took it, if one did."""

    def __init__(
        self, session: Session, timer: Timer, claim: Claim, limit: str, cost: float, unreleased: set["Permit"]
    ) -> None:
        self.holder: asyncio.Task[Any] | None = None
        self.entered = False
        self._session = session
        self._timer = timer
        self._ticket = session.limiter.request(limit, claim, cost)
        self._unreleased = unreleased
        unreleased.add(self)

    def wait(self) -> None:
        with self._waiting():
            time.sleep(_seconds_until(self._ticket.start.result()))

    async def wait_async(self) -> None:
        self.holder = asyncio.current_task()
        with self._waiting():
            await asyncio.sleep(_seconds_until(await asyncio.wrap_future(self._ticket.start)))

    def release(self, shut: float | None) -> None:
        with self._timer.paused():
            self._session.limiter.release(self._ticket, shut)
            self._unreleased.discard(self)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.monotonic()
        with self._timer.paused():
            yield
            self.entered = True
            self._session.host.tally.observe(LIMIT_WAIT, (self._ticket.limit,), [time.monotonic() - began])


def _seconds_until(start: float | None) -> float:
    if start is None:
        raise Interrupted
    return max(start - time.monotonic(), 0)
