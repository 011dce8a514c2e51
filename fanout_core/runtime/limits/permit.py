"""One call's hold on its limits, from the request to the release."""

import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Protocol

from fanout_core.model.errors import Misuse
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.futures import pending
from fanout_core.runtime.limits.report import End, Mark

STALE_GRANT = 1.0  # A grant that is this many seconds late has missed its place in the rate, and is asked for again.


class Lender(Protocol):
    def give_back(self, permit: "Permit") -> None: ...


@dataclass(eq=False)
class Permit:
    """`costs` is by limit, in the order of declaration. `outer` has the costs of the blocks that this one is inside.

    `start` yields the monotonic time at which the call may begin, or None if its run is called off.
    """

    claim: Claim
    costs: dict[str, float]
    outer: dict[str, float] = field(default_factory=dict)
    unless_held: bool = False  # It does not wait for an outage.
    not_before: float = 0  # It rests until then, before it joins its line.
    asked_at: float = field(default_factory=time.monotonic)
    start: Future[float | None] = field(default_factory=pending)
    keys: tuple[str, ...] = ()
    room: Lender | None = None  # Where it came from, if it needed no grant.
    marks: dict[str, Mark] = field(default_factory=dict)  # By key, of its start.
    ends: dict[str, End] = field(default_factory=dict)  # By key, if it was refused or failed.
    probe: bool = False
    doubted: bool = False  # When it was granted, no call had been answered since the last failure.
    past_patience: bool = False
    answered: bool = False  # The provider answered the call.
    told: bool = False  # Its end is in the news.
    called_off: bool = False
    has_inner: bool = False  # A block has been entered inside this one.

    def renew(self) -> None:
        self.start = pending()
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
