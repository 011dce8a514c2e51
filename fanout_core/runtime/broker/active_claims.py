"""The claims that a process holds, from their arrival until they are settled."""

import threading
import time
from collections.abc import Callable, Mapping

from fanout_core.model.catalog import MAX_BATCH
from fanout_core.model.states import Outcome
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.shared_state import ENTRIES, FOLLOWS, SharedState

STALE = 0.25  # A prefetched claim that has waited this long was misjudged, and is handed back.
_MOST_HELD = ENTRIES - 4 * MAX_BATCH  # Each queue's claim may bring a batch with it.
_LARGE = 16 * 1024  # Smaller outcomes are not worth counting.
_MOST_UNWRITTEN = 32 * 1024 * 1024


class ActiveClaims:
    """Runs call `start` and `end`, from any thread. All else belongs to the dispatcher's thread."""

    def __init__(self, shared: SharedState, policies: Mapping[str, Policy], on_end: Callable[[Claim], None]) -> None:
        self.held: dict[int, Claim] = {}
        self._shared = shared
        self._policies = policies
        self._on_end = on_end
        # Whoever pops a claim from here, to start it or to hand it back, has it alone.
        self._waiting: dict[int, tuple[Claim, float]] = {}
        self._free_entries: list[int] = []
        self._unwritten = 0  # The size of the large outcomes that wait to be stored.
        self._lock = threading.Lock()

    @property
    def any_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def room(self) -> int:
        """How many more claims it can take. It takes none while it drains, or while outcomes pile up."""
        if self._shared.starts_nothing or self._unwritten > _MOST_UNWRITTEN:
            return 0
        return max(_MOST_HELD - len(self.held), 0)

    def add(self, claim: Claim, now: float) -> None:
        claim.entry = self._free_entries.pop() if self._free_entries else self._shared.new_entry()
        self.held[claim.token] = claim
        if not claim.follows:
            self._waiting[claim.token] = (claim, min(now + STALE, claim.start_by) if claim.quick else claim.start_by)

    def start(self, claim: Claim) -> bool:
        """Returns false if the claim must not run."""
        if self._waiting.pop(claim.token, None) is None:
            return False
        timeout = claim.timeout or self._policies[claim.actor_name].timeout
        # Mark first and check after: the supervisor revokes what is unmarked, and kills when nothing is marked.
        self._shared.start(claim.entry, claim.token, time.monotonic() + timeout)
        for follower in claim.followers:
            self._shared.start(follower.entry, follower.token, FOLLOWS)
        now = time.monotonic()
        if now > claim.start_by or self._shared.starts_nothing or (claim.quick and self._unwritten > _MOST_UNWRITTEN):
            claim.conclude(Outcome.RELEASED)
            self.end(claim)
            return False
        claim.started_at = now
        return True

    def end(self, claim: Claim) -> None:
        """A follower that has no outcome of its own shares its leader's."""
        for follower in claim.followers:
            if follower.settlement is None and claim.settlement:
                follower.conclude(claim.settlement.outcome, claim.settlement.payload, claim.settlement.delay)
            follower.started_at = claim.started_at
            self._end(follower)
        self._end(claim)
        self._on_end(claim)

    def _end(self, claim: Claim) -> None:
        self._shared.finish(claim.entry)
        if claim.settlement and (size := len(claim.settlement.payload or "")) > _LARGE:
            claim.size = size
            with self._lock:
                self._unwritten += size
        claim.ended_at = time.monotonic()

    def withdraw(self, claim: Claim, outcome: Outcome) -> None:
        """End a claim without running it, unless it has started."""
        if self._waiting.pop(claim.token, None) is not None:
            claim.conclude(outcome)
            self.end(claim)

    def hand_back_stale(self, now: float) -> set[str]:
        """Returns the queues of the claims that it handed back."""
        draining, queues = self._shared.starts_nothing, set()
        # From the back, or a thread would skip the withdrawn claims and start later ones out of turn.
        for claim, stale_at in list(self._waiting.values())[::-1]:
            if draining or now > stale_at:
                self.withdraw(claim, Outcome.RELEASED)
                queues.add(claim.queue_name)
        return queues

    def remove(self, claim: Claim) -> None:
        self._shared.clear(claim.entry)
        self._free_entries.append(claim.entry)
        del self.held[claim.token]
        if claim.size:
            claim.settlement = None  # An idle thread still refers to its last claim.
            with self._lock:
                self._unwritten -= claim.size

    def running(self) -> list[Claim]:
        return [claim for claim in self.held.values() if claim.started_at and not claim.ended_at]
