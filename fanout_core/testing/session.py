"""What stands in for a worker's session in a test: it keeps on the ItemRun what would go to the database."""

import asyncio
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from fanout_core.api import Context
from fanout_core.runtime.broker.event_loop import start_loop
from fanout_core.runtime.broker.session import Session
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.limits.client import LimitClient
from fanout_core.runtime.limits.permit import Permit, cost_too_high
from fanout_core.runtime.limits.report import End
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.scope import ScopedThreads
from fanout_core.runtime.shared_state import Host, SharedState
from fanout_core.telemetry.tally import Tally

if TYPE_CHECKING:
    from fanout_core.testing.handler import ItemRun


@dataclass(frozen=True)
class LogLine:
    """One call of `ctx.log`."""

    message: str
    fields: dict[str, Any]


@dataclass
class LimitUse:
    """One use of a limit, with its corrected cost. `shut_for` is the seconds for which it could have held the limit."""

    name: str
    cost: float
    shut_for: float | None = None


class LocalContext(Context):
    """A test may set its key, its steps and `cancelled` at any time."""

    def __init__(self, run: Run, item: "ItemRun") -> None:
        super().__init__(run)
        self._item = item

    @property
    def idempotency_key(self) -> str:
        return self._item.idempotency_key

    @property
    def cancelled(self) -> bool:
        return self._item.cancelled

    def step(self, name: str, fn: Callable[[], Any], *, key: Any = None, **options: Any) -> Any:
        self._item._steps.expect(name, key)
        return super().step(name, fn, key=key, **options)

    async def astep(self, name: str, fn: Callable[[], Any], *, key: Any = None, **options: Any) -> Any:
        self._item._steps.expect(name, key)
        return await super().astep(name, fn, key=key, **options)


class LocalSession(Session):
    def __init__(self, item: "ItemRun") -> None:
        self._item = item
        self.host = Host(0, 0, SharedState(), Tally())
        self.loop = _shared_loop()
        self.steps = item._steps
        self.limits = _Limits(item)

    def log(self, claim: Claim, text: str, fields: dict[str, Any], level: str = "info") -> None:
        self._item.logs.append(LogLine(text, fields))
        if level == "warning":
            warnings.warn(text, stacklevel=6)

    def report_spending(self, claim: Claim) -> None:
        """The ItemRun reads it from the claim."""

    def may_read(self, task_id: int, upload_id: str) -> bool:
        return True

    def now(self) -> datetime:
        """It moves only as the item sleeps."""
        return self._item._now


class _Limits(LimitClient):
    def __init__(self, item: "ItemRun") -> None:
        self._item = item
        self._uses: dict[Permit, dict[str, LimitUse]] = {}

    def request(self, permit: Permit) -> Permit:
        return permit

    def turns(self, permit: Permit) -> Iterator[Future[float | None]]:
        for name, cost in permit.costs.items():
            rate = self._item.job.definition.catalog.limits[name].rate
            if rate and cost > max(rate.amount, 1):
                raise cost_too_high(name, cost, rate.amount)
        self._uses[permit] = {name: LimitUse(name, cost) for name, cost in permit.costs.items()}
        self._item.limits.extend(self._uses[permit].values())
        return iter(())

    def report(self, permit: Permit, end: End, error: str = "") -> None:
        if end.kind == "refused":
            self.hold(permit, end.retry_after or 0)

    def hold(self, permit: Permit, seconds: float) -> None:
        for use in self._uses[permit].values():
            use.shut_for = seconds

    def correct(self, permit: Permit, limit: str, owed: float) -> None:
        self._uses[permit][limit].cost += owed

    def release(self, permit: Permit) -> None:
        """Nobody waits for it."""

    call_off = release


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as in a worker, so that a client which a module keeps goes on working."""
    return start_loop(ScopedThreads()).loop
