"""One call's hold on its limits, from the request to the release."""

import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from fanout_core.model.errors import Misuse
from fanout_core.runtime.claim import Claim

STALE_GRANT = 1.0  # A grant that is this many seconds late has missed its place in the rate, and is asked for again.


def _pending() -> Future[float | None]:
    start: Future[float | None] = Future()
    start.set_running_or_notify_cancel()  # So that asyncio cannot cancel it under the client's thread.
    return start


@dataclass(eq=False)
class Permit:
    """`costs` is by limit, in the order of declaration. `outer` has the costs of the blocks that this one is inside.

    `start` yields the monotonic time at which the call may begin, or None if its run is called off.
    """

    claim: Claim
    costs: dict[str, float]
    outer: dict[str, float] = field(default_factory=dict)
    unless_held: bool = False  # It does not wait for an outage.
    asked_at: float = field(default_factory=time.monotonic)
    start: Future[float | None] = field(default_factory=_pending)
    grants: dict[str, int] = field(default_factory=dict)  # The number of its grant, by key.
    probe: bool = False
    used: bool = False  # Its call was made, and was not cancelled.
    answered: bool = False  # The provider answered the call.
    called_off: bool = False
    has_inner: bool = False  # A block has been entered inside this one.

    def renew(self) -> None:
        self.start = _pending()
        if self.called_off:
            self.resolve(None)

    def resolve(self, start: float | Exception | None) -> bool:
        """End the wait. Returns false if it had ended already."""
        try:
            if isinstance(start, Exception):
                self.start.set_exception(start)
            else:
                self.start.set_result(start)
        except InvalidStateError:
            return False
        return True


def cost_too_high(limit: str, cost: float, rate: float) -> Misuse:
    return Misuse(
        f"a cost of {cost:.12g} can never fit the limit {limit!r}, which allows {rate:.12g} in a period", "cost"
    )
