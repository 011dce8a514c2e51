"""The thread that reads and stores steps for all of a process's runs, a set to a statement."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple

import structlog

from fanout_core.runtime.broker import ledger
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.futures import known, pending
from fanout_core.runtime.mailbox import Mailbox
from fanout_core.store.connection import liveness
from fanout_core.store.connection.database import Database, reconnect_delay
from fanout_core.store.run import steps
from fanout_core.store.run.steps import Found

_BATCH = 500
_BATCH_BYTES = 4 * 1024 * 1024
_READ_BATCH = 50  # Each may bring 8 MiB.
_GATHER = 0.005  # Seconds that the runs which a statement has served get to come back for the next.

log = structlog.get_logger(__name__)


Statement = Callable[[Database, Sequence[Any]], Sequence[Any] | None]


class _Read(NamedTuple):
    claim: Claim
    name: str
    cache: float | None
    answer: Future[Found]


class _Write(NamedTuple):
    claim: Claim
    step: steps.Saved
    copy: bool
    answer: Future[str | None]


class _Sequel(NamedTuple):
    claim: Claim
    statement: Statement
    row: tuple[Any, ...]
    answer: Future[Any]


_NO_VALUE = known(Found(None))


class StepClient:
    """Values are JSON text. A request is repeated until the database takes it, whatever is wrong there."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._inbox: Mailbox[_Read | _Write | _Sequel | None] = Mailbox()
        self._reads: list[_Read] = []
        self._writes: list[_Write] = []
        self._sequels: list[_Sequel] = []
        self._closing = False

    def load(self, claim: Claim, name: str, cache: float | None) -> Future[Found]:
        """The future gives the item's own value or, with `cache`, one that was cached within that many seconds."""
        earlier = claim.earlier_steps
        if earlier and (value := earlier.get(name)) is not None:
            return known(Found(value, providers=json.loads(earlier.get(f"{name}{steps.MARK}providers") or "null")))
        if not (cache or earlier is None or name in earlier or name in claim.steps_stored):
            return _NO_VALUE
        self._inbox.put(request := _Read(claim, name, cache, pending()))
        return request.answer

    def save(
        self,
        claim: Claim,
        name: str,
        value: str,
        cache: float | None,
        copy: bool = False,
        call: tuple[str | None, str | None] = (None, None),
    ) -> Future[str | None]:
        """The future gives the value once it is stored, or None if the claim no longer stands.

        A `copy` of a cached value is dropped if its run has ended by then. `call` is a record and a request.
        """
        claim.steps_stored.add(name)
        step = steps.Saved(claim.message_id, claim.token, name, value, cache, *call)
        self._inbox.put(request := _Write(claim, step, copy, pending()))
        return request.answer

    def then(self, claim: Claim, statement: Statement, *values: object) -> Future[Any]:
        """Give `statement` a row of the claim's message id, its token and these values, in a set with other runs' rows.

        That follows the steps and the spending that the run has stored so far. The future gives the row's answer.
        """
        self._inbox.put(request := _Sequel(claim, statement, (claim.message_id, claim.token, *values), pending()))
        return request.answer

    def close(self) -> None:
        self._closing = True
        self._inbox.put(None)

    def run(self) -> None:
        failures = 0
        while self._collect():
            try:
                with liveness.attempt():
                    coming = self._write() + self._read()
                    self._follow_up()
                failures = 0
                if not self._has_requests():
                    self._inbox.gather(coming, _GATHER)
            except Exception as error:
                if not failures:
                    log.warning("database_unavailable", error=str(error).partition("\n")[0])
                failures += 1
                time.sleep(reconnect_delay(failures))

    def _has_requests(self) -> bool:
        return bool(self._reads or self._writes or self._sequels)

    def _collect(self) -> bool:
        """Wait for requests. Returns false once it is closed and has none."""
        lists: dict[type, list[Any]] = {_Read: self._reads, _Write: self._writes, _Sequel: self._sequels}
        while self._inbox or not (self._has_requests() or self._closing):
            with suppress(Empty):
                if request := self._inbox.get(timeout=60):
                    lists[type(request)].append(request)
        return self._has_requests()

    def _read(self) -> int:
        """Returns how many requests its answers should soon bring. A cached value brings its copy as well."""
        if not (batch := self._reads[:_READ_BATCH]):
            return 0
        first = {r.claim.token: r for r in reversed(batch) if r.claim.earlier_steps is None}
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

    def _follow_up(self) -> None:
        """Run one statement. No run's rows overtake each other, or its steps."""
        behind, batch, rest = {write.claim.token for write in self._writes}, list[_Sequel](), []
        for each in self._sequels:
            if each.claim.token in behind or len(batch) == _BATCH or (batch and each.statement != batch[0].statement):
                behind.add(each.claim.token)
                rest.append(each)
            else:
                batch.append(each)
        if batch:
            ledger.write(self._db, (each.claim for each in batch))
            answers = batch[0].statement(self._db, [each.row for each in batch]) or [None] * len(batch)
            self._sequels = rest
            for each, answer in zip(batch, answers, strict=True):
                each.answer.set_result(answer)

    def _write(self) -> int:
        """Returns how many requests its answers should soon bring."""
        batch, size = [], 0
        for request in self._writes[:_BATCH]:
            if size < _BATCH_BYTES:
                batch.append(request)
                size += len(request.step.value) + len(request.step.request or "")
        if not batch:
            return 0
        ledger.write(self._db, (request.claim for request in batch))
        rows = [request.step for request in batch if not (request.copy and request.claim.ended_at)]
        stored = steps.save(self._db, rows) if rows else {}
        del self._writes[: len(batch)]
        for request in batch:
            if (done := stored.get(request.claim.token)) is False:
                self._writes.append(request)
            else:
                request.answer.set_result(request.step.value if done else None)
        if not all(stored.values()):
            time.sleep(0.005)
        return sum(not request.copy for request in batch)
