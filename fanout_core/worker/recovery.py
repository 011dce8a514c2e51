"""Writing to the database what became of a process's claims, off the supervisor's own thread."""

import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from queue import SimpleQueue

import structlog

from fanout_core.broker.board import Board
from fanout_core.broker.policy import Policy
from fanout_core.store import claims, workers
from fanout_core.store.database import Database, patiently
from fanout_core.vocabulary.errors import SchemaError
from fanout_core.vocabulary.states import Verdict

log = structlog.get_logger(__name__)


class Recovery:
    """Each write waits its turn, and waits out any outage."""

    def __init__(self, db: Database, worker_id: int, policies: Mapping[str, Policy]) -> None:
        self._db = db
        self._worker_id = worker_id
        self._policies = policies
        self._writes: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="fanout-recovery", daemon=True)
        self._thread.start()

    def process_ended(self, process: int, timed_out: Collection[int], in_flight: Collection[int], cause: str) -> None:
        """Of its tokens, `timed_out` spend a retry, `in_flight` count a death, and the rest go back free of charge."""

        def write() -> None:
            outcomes = []
            for claim in workers.claims_of(self._db, process) if timed_out or in_flight else ():
                outcome = partial(claims.Outcome, claim.message_id, claim.token, claim.task_id, claim.position)
                if claim.token in timed_out:
                    policy = self._policies[claim.actor]
                    verdict, delay = policy.after_error(claim.attempt)
                    outcomes.append(outcome(verdict, policy.timeout_error if claim.task_id else None, delay))
                elif claim.token in in_flight:
                    outcomes.append(outcome(Verdict.DIED, cause))
            if outcomes:
                claims.settle(self._db, outcomes)
            workers.remove_process(self._db, self._worker_id, process)

        self._writes.put(write)

    def revoke_unstarted(self, process: int, board: Board, older_than: float) -> None:
        """Hand back what a process prefetched before it stopped tending its claims."""
        if self._writes.empty():
            self._writes.put(lambda: workers.revoke_unstarted(self._db, process, board.started, older_than))

    def close(self, timeout: float) -> None:
        self._writes.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while write := self._writes.get():
            try:
                patiently(write)
            except SchemaError:
                pass  # With no schema there are no claims.
            except Exception:
                log.exception("recovery_failed")
