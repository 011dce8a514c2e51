"""The thread that reads and stores steps for all of a process's runs, a set to a statement."""

import time
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple, TypeVar

import structlog

from fanout_core.runtime.broker import ledger
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.mailbox import Mailbox
from fanout_core.store import progress, steps
from fanout_core.store.database import Database, reconnect_delay
from fanout_core.store.steps import Found

T = TypeVar("T")

_BATCH = 500
_BATCH_BYTES = 4 * 1024 * 1024
_READ_BATCH = 50  # Each may bring 8 MiB.
_GATHER = 0.005  # Seconds that the runs which a statement has served get to come back for the next.

log = structlog.get_logger(__name__)


class _Request(NamedTuple):
    claim: Claim
    name: str
    value: str | None  # None asks for the stored one.
    cache: float | None
    answer: Future[Any]
    copy: bool

    @property
    def needless(self) -> bool:
        return self.copy and self.claim.ended_at > 0


class _Sharing(NamedTuple):
    claim: Claim
    shared: bool
    answer: Future[None]


def known(value: T) -> Future[T]:
    """A future that has its value already."""
    answer: Future[T] = Future()
    answer.set_result(value)
    return answer


def _pending() -> Future[Any]:
    answer: Future[Any] = Future()
    answer.set_running_or_notify_cancel()  # So that asyncio cannot cancel it.
    return answer


_NO_VALUE = known(Found(None))


class StepClient:
    """Values are JSON text. A request is repeated until the database takes it, whatever is wrong there."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._inbox: Mailbox[_Request | _Sharing | None] = Mailbox()
        self._reads: list[_Request] = []
        self._writes: list[_Request] = []
        self._sharings: list[_Sharing] = []
        self._closing = False

    def load(self, claim: Claim, name: str, cache: float | None) -> Future[Found]:
        """The future gives the item's own value or, with `cache`, one that was cached within that many seconds."""
        earlier = claim.earlier_steps
        if earlier and (value := earlier.get(name)) is not None:
            return known(Found(value))
        if cache or earlier is None or name in earlier or name in claim.steps_stored:
            return self._ask(claim, name, None, cache)
        return _NO_VALUE

    def save(self, claim: Claim, name: str, value: str, cache: float | None, copy: bool = False) -> Future[str | None]:
        """The future gives the value once it is stored, or None if the claim no longer stands.

        A `copy` of a cached value is dropped if its run has ended by then.
        """
        claim.steps_stored.add(name)
        return self._ask(claim, name, value, cache, copy)

    def share(self, claim: Claim, shared: bool) -> Future[None]:
        """Put those of the item's steps that have `cache` in the cache, or take them out."""
        self._inbox.put(sharing := _Sharing(claim, shared, _pending()))
        return sharing.answer

    def close(self) -> None:
        self._closing = True
        self._inbox.put(None)

    def run(self) -> None:
        failures = 0
        while self._collect():
            try:
                with progress.attempt():
                    coming = self._write() + self._read()
                    self._share()
                failures = 0
                if not self._has_requests():
                    self._inbox.gather(coming, _GATHER)
            except Exception as error:
                if not failures:
                    log.warning("database_unavailable", error=str(error).partition("\n")[0])
                failures += 1
                time.sleep(reconnect_delay(failures))

    def _ask(self, claim: Claim, name: str, value: str | None, cache: float | None, copy: bool = False) -> Future[Any]:
        self._inbox.put(request := _Request(claim, name, value, cache, _pending(), copy))
        return request.answer

    def _has_requests(self) -> bool:
        return bool(self._reads or self._writes or self._sharings)

    def _collect(self) -> bool:
        """Wait for requests. Returns false once it is closed and has none."""
        while self._inbox or not (self._has_requests() or self._closing):
            with suppress(Empty):
                request = self._inbox.get(timeout=60)
                if isinstance(request, _Sharing):
                    self._sharings.append(request)
                elif request:
                    (self._reads if request.value is None else self._writes).append(request)
        return self._has_requests()

    def _read(self) -> int:
        """Returns how many requests its answers should soon bring. A cached value brings its copy as well."""
        if not (batch := self._reads[:_READ_BATCH]):
            return 0
        first = {r.claim.token: r for r in batch if r.claim.earlier_steps is None}
        values = steps.load(
            self._db,
            [(r.claim.task_id, r.claim.position, r.name, r.cache, first.get(r.claim.token) is r) for r in batch],
        )
        del self._reads[: len(batch)]
        for request, value in zip(batch, values, strict=True):
            if value.others is not None:
                request.claim.earlier_steps = value.others
            request.answer.set_result(value)
        return len(batch) + sum(value.cached and value.value is not None for value in values)

    def _share(self) -> None:
        if batch := self._sharings[:_READ_BATCH]:
            steps.share(self._db, [(each.claim.message_id, each.claim.token, each.shared) for each in batch])
            del self._sharings[: len(batch)]
            for each in batch:
                each.answer.set_result(None)

    def _write(self) -> int:
        """Returns how many requests its answers should soon bring."""
        batch, size = [], 0
        for request in self._writes[:_BATCH]:
            if size < _BATCH_BYTES:
                batch.append(request)
                size += len(request.value or "")
        if not batch:
            return 0
        ledger.write(self._db, (request.claim for request in batch))
        rows = [(r.claim.message_id, r.claim.token, r.name, r.value, r.cache) for r in batch if not r.needless]
        stored = steps.save(self._db, rows) if rows else {}
        del self._writes[: len(batch)]
        for request in batch:
            if (done := stored.get(request.claim.token)) is False:
                self._writes.append(request)
            else:
                request.answer.set_result(request.value if done else None)
        if not all(stored.values()):
            time.sleep(0.005)
        return sum(not request.copy for request in batch)
