"""A run's place in a limit's line."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from fanout_core.actors.timer import Timer
from fanout_core.broker.claim import Claim
from fanout_core.broker.limiter import STALE_GRANT
from fanout_core.broker.session import Session
from fanout_core.telemetry.tally import LIMIT_WAIT
from fanout_core.vocabulary.errors import Interrupted

_MISSED_TURNS = 2  # Then it goes ahead, or a process whose handlers hog the GIL might never make its call.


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
            for start in self._turns():
                time.sleep(_seconds_until(start.result()))

    async def wait_async(self) -> None:
        self.holder = asyncio.current_task()
        with self._waiting():
            for start in self._turns():
                await asyncio.sleep(_seconds_until(await asyncio.wrap_future(start)))

    def release(self, shut: float | None) -> None:
        with self._timer.paused():
            self._session.limiter.release(self._ticket, shut)
            self._unreleased.discard(self)

    def _turns(self) -> Iterator[Future[float | None]]:
        """A run that was frozen past its turn asks for another."""
        for _ in range(_MISSED_TURNS):
            yield self._ticket.start
            missed = self._ticket
            if time.monotonic() - (missed.start.result() or 0) < STALE_GRANT:
                return
            self._session.limiter.release(missed)
            self._ticket = self._session.limiter.request(missed.limit, missed.claim, missed.cost)
        yield self._ticket.start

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
