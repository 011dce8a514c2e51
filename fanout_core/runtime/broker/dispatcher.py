"""The thread that settles what a process has finished and claims more, in sets and in one round trip."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty

import psycopg2
import structlog

from fanout_core.model.encoding import describe
from fanout_core.model.errors import FanoutError
from fanout_core.model.states import Outcome
from fanout_core.runtime.broker import ledger, measuring
from fanout_core.runtime.broker.active_claims import STALE, ActiveClaims
from fanout_core.runtime.broker.capacity import Capacity, Room
from fanout_core.runtime.claim import Claim, from_reply
from fanout_core.runtime.limits.waiters import Waiters
from fanout_core.runtime.mailbox import Mailbox
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.shared_state import Host
from fanout_core.store.connection import liveness
from fanout_core.store.connection.database import Database, reconnect_delay
from fanout_core.store.operation import workers
from fanout_core.store.operation.workers import WorkerInfo
from fanout_core.store.run import claims
from fanout_core.store.run.claims import Actors, ClaimRequest, LogLine, Owner, QueueReport, Settlement
from fanout_core.telemetry import tally

_POLL = 1.0  # Seconds between looks at every queue, in case a notification was missed.
_SOON = 0.1  # Seconds between tries while waiting for a lease.
_AGAIN = 0.02  # Seconds until a second look. A small task is not announced if it is submitted behind waiting messages.
_BATCH_BYTES = 4 * 1024 * 1024  # A set is copied several times on its way to the database.
# In a set. Each costs about a millisecond, and the rows of all stay locked until the commit.
# With 1,000 open tasks, larger sets made processes wait for each other for seconds.
_MOST_TASKS = 100
_LOG_BACKLOG = 10_000  # A task keeps no more events than this anyway.
_LOG_BATCH = 500

log = structlog.get_logger(__name__)


class Dispatcher:
    """Other threads reach it only through its public methods and the ends of their runs."""

    def __init__(
        self,
        db: Database,
        host: Host,
        queues: list[str],
        policies: Mapping[str, Policy],
        capacity: Capacity,
        deliver: Callable[[Claim], None],
    ) -> None:
        self._db = db
        self._host = host
        self._deliver = deliver
        self._capacity = capacity
        self._policies = dict(policies)
        self._queues: deque[str] = deque()
        self._actors = Actors([], [])
        self._inbox: Mailbox[Claim | str | Callable[[], None] | None] = Mailbox()
        self.active_claims = ActiveClaims(host.shared, self._policies, self._inbox.put)
        self._ended: list[Claim] = []
        self._lines: deque[LogLine] = deque(maxlen=_LOG_BACKLOG)
        self._spenders: deque[Claim] = deque()
        self._owner = Owner(host.worker_id, host.process_id, 0)
        self._attached = False
        self._promising: set[str] = set()  # Queues that may have work for this process.
        self._uncapped: set[str] = set()
        self._ask_at: dict[str, float] = {}
        self._poll_at = self._recheck_at = 0.0
        self._late_info: WorkerInfo | None = None
        self._again = False
        self._put_off = False  # The latest statement left its outcomes to the next, which must take them.
        self._closing = False
        self.paused = False
        self._serve(queues, policies)

    def serve(self, info: WorkerInfo, policies: Mapping[str, Policy]) -> None:
        """Claim for actors, and from queues, that were declared after the start."""

        def adopt() -> None:
            self._serve(info.queues, policies)
            self._late_info, self._attached = info, False

        self._inbox.put(adopt)

    def set_waiters(self, waiters: Waiters) -> None:
        self._inbox.put(partial(self._set_waiters, waiters))

    def wake(self, queue: str = "") -> None:
        """Say that a queue, or any, may have work."""
        self._inbox.put(queue)

    def recheck(self, _task_id: str = "") -> None:
        """Say that a running claim may have been cancelled."""
        self._recheck_at = 0.0
        self._inbox.put(None)

    def log(self, line: LogLine) -> None:
        self._lines.append(line)
        self._inbox.put(None)

    def report_spending(self, claim: Claim) -> None:
        self._spenders.append(claim)
        self._inbox.put(None)

    def close(self) -> None:
        """Make `run` return once all that is held has been settled."""
        self._closing = True
        self._inbox.put(None)

    def run(self) -> None:
        failures = 0
        while self.active_claims.held or self._spenders or not self._closing:
            try:
                self._wait()
                with liveness.attempt():
                    self._round()
            except Exception as error:
                # Outcomes are kept for the next round. A claim may have committed unseen; attaching releases it.
                self._attached = False
                if not isinstance(error, FanoutError | psycopg2.Error):
                    log.exception("dispatcher_failed")
                elif not failures and self._host.shared.ready:
                    log.warning("database_unavailable", error=str(error).partition("\n")[0])
                failures += 1
                time.sleep(reconnect_delay(failures))
                self.wake()
            else:
                failures = 0

    def _wait(self) -> None:
        now = time.monotonic()
        until = min(self._poll_at, min(self._ask_at.values(), default=math.inf))
        if self._ended or self._lines or self._spenders or self._again:
            until = now
        elif not self._attached or self.active_claims.any_waiting:
            until = min(until, now + (STALE / 2 if self._attached else _SOON))
        with suppress(Empty):
            self._receive(self._inbox.get(timeout=max(until - now, 0)))
        if not self._again and (seconds := self._capacity.time_to_gather()):
            time.sleep(seconds)
        self._again = False
        self._host.shared.beat()
        now = time.monotonic()
        self._capacity.forget(self.active_claims.hand_back_stale(now))
        while self._inbox:
            self._receive(self._inbox.get())
        if now >= self._poll_at:
            self._poll_at = now + _POLL
            self._promising.update(self._queues)
        for queue in [queue for queue, due in self._ask_at.items() if due <= now]:
            del self._ask_at[queue]
            self._promising.add(queue)

    def _receive(self, news: Claim | str | Callable[[], None] | None) -> None:
        if isinstance(news, Claim):
            self._ended += news.followers
            self._ended.append(news)
            self._capacity.remove(news)
            # A plain success on a queue with no cap makes no work ready, so one that has run dry is not asked again.
            plain = (
                news.counts_in_cap and news.task and news.settlement and news.settlement.outcome is Outcome.SUCCEEDED
            )
            if not (plain and news.queue_name in self._uncapped):
                self._promising.add(news.queue_name)
        elif callable(news):
            news()
        elif news is not None:
            self._promising.update([news] if news else self._queues)
            if news in self._queues:
                self._ask_by(news, time.monotonic() + _AGAIN)

    def _serve(self, queues: list[str], policies: Mapping[str, Policy]) -> None:
        for queue in [queue for queue in queues if queue not in self._queues]:
            self._queues.append(queue)
            self._capacity.serve(queue)
        self._policies.update(policies)
        self._choose_actors()

    def _set_waiters(self, waiters: Waiters) -> None:
        before, self._capacity.waiters = self._capacity.waiters, waiters
        if before.held != waiters.held or before.groups - waiters.groups:
            self._choose_actors()

    def _choose_actors(self) -> None:
        avoided = self._capacity.actors_to_avoid()
        self._actors = Actors(
            [name for name, policy in self._policies.items() if policy.control],
            [name for name, policy in self._policies.items() if not policy.control and name not in avoided],
        )
        self._promising.update(self._queues)

    def _ask_by(self, queue: str, moment: float) -> None:
        self._ask_at[queue] = min(self._ask_at.get(queue, math.inf), moment)

    def _round(self) -> None:
        if not self._attached:
            self._owner = self._owner._replace(epoch=self._owner.epoch + 1)
            self._attached = claims.attach(self._db, self._owner, self.active_claims.held)
            self._promising.update(self._queues)
            if self._attached and self._late_info:
                workers.declare(self._db, self._owner.worker, self._late_info)
            if self._attached:
                self._host.shared.mark_ready()
        self._write_spending()
        self._write_lines()
        self._mark_cancelled()

        batch = self._next_batch()
        newly_quick = self._capacity.learn(batch)
        behind = len(self._ended) - len(batch) > _MOST_TASKS
        room = self._capacity.room(time.monotonic(), 0 if self.paused or behind else self.active_claims.room)
        asks = self._asks(batch, room) if self._attached else []
        if not (batch or asks):
            return
        # A first prefetch goes alone, since the threads have nothing to run and settling might wait for a manager.
        first = set() if self._put_off else newly_quick & self._uncapped & {ask.queue for ask in asks if ask.spare}
        self._put_off = bool(first) and all(claim.queue_name in first for claim in batch)
        batch = [] if self._put_off else batch
        sent_at = time.monotonic()
        settlements = [claim.settlement for claim in batch if claim.settlement]
        avoid = self._capacity.waiters.groups
        try:
            reply = claims.settle_and_claim(self._db, self._owner, settlements, asks, self._actors, room.threads, avoid)
        except claims.VALUE_ERRORS:
            self._settle_one_by_one(settlements)
            self._settled(batch)
            raise
        now = time.monotonic()
        leases = [report.lease_left for report in reply.reports if report.lease_left and report.lease_left > 0]
        start_by = sent_at + min(leases, default=0)
        claimed, leaders = from_reply(reply)
        self._capacity.add(leaders, room)
        for claim in claimed:
            claim.start_by = start_by
            self.active_claims.add(claim, now)
        for claim in leaders:
            self._deliver(claim)
        if batch:
            self._host.tally.observe(tally.SETTLE, (), [now - sent_at])
            self._settled(batch)
        for report in reply.reports:
            self._note(report, now)
        self._promising.difference_update(reply.dry)
        self._capacity.forget_all_but(self._promising)

    def _next_batch(self) -> list[Claim]:
        size, tasks = 0, set()
        for count, claim in enumerate(self._ended):
            size += len(claim.settlement.payload or "") if claim.settlement else 0
            tasks.add(claim.task_id)
            if count and (size > _BATCH_BYTES or len(tasks) > _MOST_TASKS):
                return self._ended[:count]
        return self._ended[:]

    def _asks(self, batch: list[Claim], room: Room) -> list[ClaimRequest]:
        """The queues take turns to go first. Quick ones lead, since they leave the threads to the others."""
        freed = Counter(claim.queue_name for claim in batch if claim.counts_in_cap and not claim.follows)
        asks = []
        for queue in self._queues:
            must = queue in freed and queue not in self._uncapped
            if must or (queue in self._promising and (room.threads or self._capacity.is_own(queue))):
                ask = self._capacity.request(queue, freed[queue], room)
                if must or (room.spares.get(queue) != 0 and (room.threads or ask.room)):
                    asks.append(ask)
        if asks:
            self._queues.rotate(-1 - self._queues.index(asks[0].queue))
        return sorted(asks, key=lambda ask: not ask.spare)

    def _note(self, report: QueueReport, now: float) -> None:
        if report.lease_left is None:
            self._attached = False
        elif report.ask_in is not None:
            self._ask_by(report.queue, now + max(report.ask_in, 0.002))
        self._again |= bool(report.again)
        (self._uncapped.add if report.capped is False else self._uncapped.discard)(report.queue)
        if not report.more:
            self._promising.discard(report.queue)

    def _settled(self, batch: list[Claim]) -> None:
        del self._ended[: len(batch)]
        measuring.record(self._host.tally, batch)
        for claim in batch:
            self.active_claims.remove(claim)
            self._again |= claim.size > 0  # Claiming may have been waiting for it to be stored.

    def _settle_one_by_one(self, settlements: list[Settlement]) -> None:
        """The database refused a value. Find the outcome at fault, so that its neighbours do not pay for it."""
        for settlement in settlements:
            try:
                claims.settle(self._db, [settlement])
            except claims.VALUE_ERRORS as error:
                reason = None if settlement.task_id is None else f"its outcome cannot be stored: {describe(error)}"
                claims.settle(self._db, [settlement._replace(outcome=Outcome.FAILED, payload=reason, delay=None)])

    def _write_spending(self) -> None:
        spenders = [self._spenders.popleft() for _ in range(len(self._spenders))]
        try:
            ledger.write(self._db, spenders)
        except Exception:
            self._spenders.extend({claim.token: claim for claim in spenders}.values())
            raise

    def _write_lines(self) -> None:
        """Lines go before their run's outcome, which ends the claim that they are written under."""
        for _ in range(math.ceil(len(self._lines) / _LOG_BATCH)):
            lines = [self._lines.popleft() for _ in range(min(len(self._lines), _LOG_BATCH))]
            try:
                claims.record_logs(self._db, lines)
            except claims.VALUE_ERRORS:
                log.exception("log_lines_dropped")
            except Exception:
                self._lines.extendleft(reversed(lines))
                raise

    def _mark_cancelled(self) -> None:
        """It runs when notified, and otherwise each second, or less often with thousands of claims."""
        now, asked = time.monotonic(), not self._recheck_at
        if now < self._recheck_at:
            return
        self._recheck_at = now + _POLL * max(1, len(self.active_claims.held) / 1000)
        live = [claim for claim in self.active_claims.held.values() if not claim.ended_at]
        if live and (asked or any(0 < claim.started_at < now - STALE for claim in live)):
            wanted = claims.wanted(self._db, [claim.message_id for claim in live])
            for claim in live:
                claim.over_budget = claim.counts_in_cap and wanted.get(claim.token, False)
                if claim.token not in wanted:
                    claim.cancelled = True
                    self.active_claims.withdraw(claim, Outcome.RELEASED)
