"""A worker's lease, and the chores that every worker shares with no leader."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import structlog

from fanout_core.model.errors import DatabaseUnavailable, FanoutError, InvalidInput, SchemaError, SchemaTooNew
from fanout_core.model.stall import Stall
from fanout_core.store.connection.database import Database, Impatient, reconnect_delay
from fanout_core.store.migration import schema
from fanout_core.store.operation import workers
from fanout_core.store.task import tasks

_RENEWALS_PER_LEASE = 5
_GAP = 0.6  # Of a lease. After this long with no renewal, other workers may have missed theirs too.
_COMPLAIN_EVERY = 30.0

log = structlog.get_logger(__name__)


def new_id() -> int:
    """An id for a worker or process. Choosing it here makes registering safe to repeat."""
    return secrets.randbits(62) + 1


class Lease:
    """Registers the worker once the database allows, and keeps it registered. `fatal` is set if that can never work.

    `started` gives the tokens that each live process has started, or None if it cannot tell just now. After each
    renewal, all else that they have held for a lease is released: a failover may have forgotten that it was.
    On a schema that this code cannot use, a `supervised` worker keeps its lease while its processes drain. Any other
    lets it lapse, which ends its claiming.
    """

    def __init__(
        self,
        db: Database,
        info: workers.WorkerInfo,
        started: Callable[[], Mapping[int, Collection[int]] | None] = lambda: None,
        *,
        supervised: bool = False,
    ) -> None:
        self.worker_id = new_id()
        self.draining = False
        self.fatal: FanoutError | None = None
        self.complaint = ""  # Why the last renewal failed.
        self.unusable_schema: Stall | None = None
        self.stall: Stall | None = None  # What the next renewal puts on record.
        self._started = started
        self._supervised = supervised
        self._renewing = db.with_pool(1)
        self._chores = db.with_pool(2)
        self._info = info
        self._interval = info.lease / _RENEWALS_PER_LEASE
        self._stopped = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="fanout-lease", daemon=True)
        self._renewed_at: float | None = None
        self._up_since: float | None = None
        self._vacuum_at = 0.0

    @property
    def held(self) -> bool:
        return self._renewed_at is not None and time.monotonic() - self._renewed_at < self._info.lease

    def in_touch_since(self) -> float | None:
        """Since when its renewals have gone through with no gap, or None if they do not now."""
        recent = time.monotonic() - (self._renewed_at or 0) <= self._info.lease * _GAP
        return self._up_since if recent else None

    def start(self) -> None:
        self._renewer.start()
        threading.Thread(target=self._keep_doing_chores, name="fanout-chores", daemon=True).start()

    def stop(self) -> None:
        """Leave, and hand back any claims. If the database is away, the lease lapses instead."""
        self._stopped.set()
        self._renewer.join(self._interval)
        if self._renewed_at is not None:
            with suppress(FanoutError):
                workers.leave(self._renewing, self.worker_id)
        self._renewing.close()
        self._chores.close()

    def _keep_renewing(self) -> None:
        failures, complained_at = 0, 0.0
        while not self._stopped.is_set():
            try:
                self._renew()
            except Exception as error:
                if isinstance(error, SchemaTooNew | InvalidInput) and self._renewed_at is None:
                    self.fatal = error
                    return
                self._up_since = None
                failures += 1
                if str(error) != self.complaint or time.monotonic() - complained_at > _COMPLAIN_EVERY:
                    complained_at, self.complaint = time.monotonic(), str(error)
                    log.warning("waiting_for_database", reason=self.complaint)
                self._stopped.wait(reconnect_delay(failures, self._info.lease / 10))
            else:
                if failures:
                    log.info("database_ready")
                failures, self.complaint = 0, ""
                self._stopped.wait(self._interval)

    def _renew(self) -> None:
        asked_at = time.monotonic()
        first = self._renewed_at is None
        # The deadline leaves time to reconnect and renew before the lease lapses.
        deadline = self._info.lease * 0.3
        if self.unusable_schema:
            self._check_schema(deadline)
        renewal = None if first else self._extend(deadline)
        if renewal is None:
            if self._stopped.is_set():
                return
            schema.check(self._renewing)
            if not first:
                log.warning("lease_lost", detail="its claims went to other workers, and late results are dropped")
            workers.register(self._renewing, self.worker_id, self._info)
        if self.in_touch_since() is None:
            self._up_since = time.monotonic()
        self._renewed_at = asked_at
        # On this connection, since it may be the only one that the worker still has.
        if renewal and not self.unusable_schema and (started := self._started()) is not None:
            try:
                workers.release_unheld(self._renewing, self.worker_id, renewal, started, deadline)
            except Exception as error:
                log.warning("release_failed", reason=str(error).partition("\n")[0])

    def _extend(self, deadline: float) -> workers.Renewal | None:
        stall = self.unusable_schema or self.stall
        try:
            renewal = workers.renew(self._renewing, self.worker_id, self.draining, deadline, stall)
        except DatabaseUnavailable:
            raise
        except Exception:
            self._check_schema(deadline)
            raise
        if renewal and renewal.revision != schema.REVISION and not self.unusable_schema:
            self._check_schema(deadline)
        return renewal

    def _check_schema(self, deadline: float) -> None:
        try:
            schema.check(Impatient(self._renewing, deadline))
        except SchemaError as error:
            if self.unusable_schema is None:
                log.error("schema_unusable", reason=str(error))
            self.unusable_schema = Stall("schema", str(error))
            if not self._supervised:
                raise
        else:
            self.unusable_schema = None

    def _keep_doing_chores(self) -> None:
        busy = False
        while not self._stopped.wait(0 if busy else self._interval):
            busy = False
            if (up_since := self.in_touch_since()) is None or self.unusable_schema:
                continue
            try:
                busy = self._do_chores(up_since)
            except FanoutError:
                pass  # The renewer reports it.
            except Exception:
                log.exception("chores_failed")

    def _do_chores(self, up_since: float) -> bool:
        """Returns whether more is left. A restart of the database must not look like everyone dying."""
        chores = workers.chores(self._chores, time.monotonic() - up_since)
        # A question that an outage held up is answered at its end, when no worker has been able to renew yet.
        for worker in chores.lapsed if self.in_touch_since() == up_since else ():
            if (claims := workers.reclaim(self._chores, worker)) is not None:
                log.warning("worker_reclaimed", worker=worker, claims=claims)
        if chores.bloated and time.monotonic() > self._vacuum_at:
            self._vacuum_at = float("inf")
            threading.Thread(target=self._vacuum, name="fanout-vacuum", daemon=True).start()
        cleared = sum(tasks.clear_batch(self._chores, task_id) for task_id in chores.clearing)
        if moved := [] if self._info.task else tasks.move_misplaced(self._chores):
            log.info("tasks_moved", count=len(moved), reason="their job is now declared on another queue")
        return bool(cleared or moved)

    def _vacuum(self) -> None:
        began = time.monotonic()
        try:
            workers.vacuum_queue(self._chores)
        except Exception as error:
            log.warning("vacuum_failed", error=str(error))
        # At most a tenth of the time, even if an old transaction keeps it from removing anything.
        self._vacuum_at = began + 10 * (time.monotonic() - began)
