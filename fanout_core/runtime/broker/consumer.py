"""The two ends at which Dramatiq's Worker meets the claims that the dispatcher holds."""

import threading
import time
from queue import Empty

import dramatiq

from fanout_core.model.states import Outcome
from fanout_core.runtime.broker import actor_errors
from fanout_core.runtime.broker.active_claims import ActiveClaims
from fanout_core.runtime.claim import Claim, current_claim
from fanout_core.runtime.mailbox import Mailbox
from fanout_core.telemetry import logs

_NAP = 2.0  # Seconds. Each queue has a consumer's thread, and hundreds that woke often would keep a core busy.


class Consumer(dramatiq.Consumer):
    """Takes one queue's acknowledgements. It does no I/O and keeps no state, so Dramatiq may rebuild it at will."""

    def __init__(self, active_claims: ActiveClaims, timeout: float, stopping: threading.Event) -> None:
        self._active_claims = active_claims
        self._stopping = stopping
        self._timeout = timeout

    def __next__(self) -> None:
        """Claims go straight to the WorkQueue, which saves each a hop through this consumer's thread."""
        if self._stopping.is_set():
            time.sleep(min(self._timeout, 0.02))
        else:
            self._stopping.wait(_NAP)

    def ack(self, message: Claim) -> None:
        if message.settlement is None:
            if message.task_id is not None:
                message.conclude(Outcome.FAILED, "a Dramatiq middleware skipped or refused its message")
            elif message.failed:
                message.conclude(Outcome.FAILED, actor_errors.masked(message._message).encode().decode())
            else:
                message.conclude(Outcome.SUCCEEDED)
        if message.unlogged is not None:
            actor_errors.log_end(message)
        self._active_claims.end(message)

    nack = ack


class WorkQueue:
    """Stands in for the Worker's priority queue: claims arrive in order already, and some are withdrawn meanwhile."""

    def __init__(self, active_claims: ActiveClaims) -> None:
        self._active_claims = active_claims
        self._entries: Mailbox[Claim] = Mailbox()
        self.put = self._entries.put

    def get(self, timeout: float) -> tuple[int, Claim]:
        while True:
            claim = self._entries.get(timeout=timeout)
            if self.begin(claim):
                return 0, claim

    def begin(self, claim: Claim) -> bool:
        """Make it the current claim, or return false if it must not run."""
        if started := self._active_claims.start(claim):
            current_claim.set(claim)
            logs.subject.set(claim)
        return started

    def task_done(self) -> None:
        current_claim.set(None)
        logs.subject.set(None)

    def get_nowait(self) -> tuple[int, Claim]:
        """The Worker asks this for messages to requeue when it stops. The dispatcher hands them back itself."""
        raise Empty

    @property
    def unfinished_tasks(self) -> int:
        return len(self._active_claims.held)

    def join(self) -> None:
        while self.unfinished_tasks:
            time.sleep(0.01)
