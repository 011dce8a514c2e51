"""Writing to the database what became of a process's claims, off the supervisor's own thread."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import structlog

from fanout_core.model.errors import SchemaError
from fanout_core.model.states import Outcome
from fanout_core.runtime.policy import Policy
from fanout_core.store.connection.database import Database, patiently
from fanout_core.store.operation import workers
from fanout_core.store.run import claims

log = structlog.get_logger(__name__)


class Blame(NamedTuple):
    """The tokens of the runs that answer for the end of a process."""

    timed_out: Collection[int]  # Each spends a retry.
    stalled: Collection[int]  # Past their timeouts, perhaps through another's fault. Each runs alone next.
    crashed: Collection[int]  # Each counts a death, of `cause`.
    cause: str


class Recovery:
    """Each write waits its turn, and waits out any outage. `count` is told each timed-out run's actor and outcome."""

    def __init__(
        self, db: Database, worker_id: int, policies: Mapping[str, Policy], count: Callable[[str, Outcome], None]
    ) -> None:
        self._count = count
        self._db = db
        self._worker_id = worker_id
        self._policies = policies
        self._uncharged: dict[int, tuple[set[int], float]] = {}
        self._writes: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="fanout-recovery", daemon=True)
        self._thread.start()

    def process_ended(self, process: int, blame: Blame) -> None:
        """Charge the claims that are to blame, and hand back the rest free of charge."""
        if blamed := {*blame.timed_out, *blame.stalled, *blame.crashed}:
            self._uncharged[process] = (blamed, time.monotonic())
            self._writes.put(partial(self._charge, process, blame))
            self._writes.put(partial(self._uncharged.pop, process))
        self._writes.put(partial(workers.remove_process, self._db, self._worker_id, process))

    def uncharged(self, ended_after: float) -> dict[int, set[int]]:
        """The tokens that are yet to be charged, for each process that ended after that moment."""
        return {process: tokens for process, (tokens, at) in self._uncharged.copy().items() if at > ended_after}

    def close(self, timeout: float) -> None:
        self._writes.put(None)
        self._thread.join(timeout)

    def _charge(self, process: int, blame: Blame) -> None:
        if blame.stalled:
            workers.suspect(self._db, process, blame.stalled)
        settlements, timeouts = [], []
        for claim in workers.claims_of(self._db, process):
            settlement = partial(claims.Settlement, claim.message_id, claim.token, claim.task_id, claim.position)
            if (claim.leader or claim.token) in blame.timed_out:
                policy = self._policies[claim.actor]
                outcome, delay = policy.after_error(claim.attempt)
                if outcome is Outcome.FAILED and (claim.batch_size or 1) > 1:
                    outcome = Outcome.SPLIT
                settlements.append(settlement(outcome, policy.timeout_error if claim.task_id else None, delay))
                timeouts.append((claim.actor, outcome))
            elif (claim.leader or claim.token) in blame.stalled:
                settlements.append(
                    settlement(Outcome.DIED, "a handler held up its whole process, so it will run alone")
                )
            elif claim.token in blame.crashed:
                settlements.append(settlement(Outcome.DIED, blame.cause))
        if settlements:
            claims.settle(self._db, settlements)
        for actor, outcome in timeouts:
            self._count(actor, outcome)

    def _run(self) -> None:
        while write := self._writes.get():
            try:
                patiently(write)
            except SchemaError:
                pass  # With no schema there are no claims.
            except Exception:
                log.exception("recovery_failed")
