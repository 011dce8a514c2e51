"""The two ends at which Dramatiq's Worker meets the claims that the exchange holds."""

import time
from queue import Empty

import dramatiq

from fanout_core.broker.claim import Claim, current_claim
from fanout_core.broker.holdings import Holdings
from fanout_core.broker.mailbox import Mailbox
from fanout_core.telemetry import logs
from fanout_core.vocabulary.states import Verdict


class Consumer(dramatiq.Consumer):
    """Takes one queue's acknowledgements. It does no I/O and keeps no state, so Dramatiq may rebuild it at will."""

    def __init__(self, holdings: Holdings, timeout: float) -> None:
        self._holdings = holdings
        self._timeout = timeout

    def __next__(self) -> None:
        """Claims go straight to the WorkQueue, which saves each a hop through this consumer's thread."""
        time.sleep(self._timeout)

    def ack(self, message: Claim) -> None:
        if message.outcome is None:
            if message.task_id is not None:
                message.conclude(Verdict.FAILED, "a Dramatiq middleware skipped or refused its message")
            elif message.failed:
                message.conclude(Verdict.FAILED, message.encode().decode())
            else:
                message.conclude(Verdict.SUCCEEDED)
        self._holdings.end(message)

    nack = ack


class WorkQueue:
    """Stands in for the Worker's priority queue: claims arrive in order already, and some are withdrawn meanwhile."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._entries: Mailbox[Claim] = Mailbox()
        self.put = self._entries.put

    def get(self, timeout: float) -> tuple[int, Claim]:
        while True:
            claim = self._entries.get(timeout=timeout)
            if self._holdings.start(claim):
                current_claim.set(claim)
                logs.subject.set(claim)
                return 0, claim

    def task_done(self) -> None:
        current_claim.set(None)
        logs.subject.set(None)

    def get_nowait(self) -> tuple[int, Claim]:
        """The Worker asks this for messages to requeue when it stops. The exchange hands them back itself."""
        raise Empty

    @property
    def unfinished_tasks(self) -> int:
        return len(self._holdings.held)

    def join(self) -> None:
        while self.unfinished_tasks:
            time.sleep(0.01)
