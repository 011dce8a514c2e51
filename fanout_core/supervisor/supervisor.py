"""The supervisor: it holds the lease, and replaces processes that die, hang or cannot work. It runs no handler."""

import math
import os
import tempfile
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import structlog

from fanout_core.api import Fanout
from fanout_core.model.errors import InvalidInput
from fanout_core.model.stall import Stall
from fanout_core.runtime.broker import measuring
from fanout_core.runtime.broker.lease import Lease
from fanout_core.runtime.shared_state import UNWIND
from fanout_core.store.connection.database import reconnect_delay
from fanout_core.supervisor.orphans import Orphans
from fanout_core.supervisor.process import ProcessOptions
from fanout_core.supervisor.process_handle import ProcessHandle
from fanout_core.supervisor.recovery import Blame, Recovery
from fanout_core.supervisor.scheduler import Scheduler
from fanout_core.supervisor.stalls import Stalls
from fanout_core.telemetry import logs, sources
from fanout_core.telemetry.tally import DEATHS, Tally

_TICK = 0.1
_STUCK = 300.0  # Seconds. Far longer than the deadlines of all the statements between two pulses.
_LAST_WRITES = 2.0  # Seconds to wait for the database on the way out.
_TO_EXIT = 5.0  # Seconds that a process gets to exit, however short the lease.
_SLOWEST_RESTART = 10.0

log = structlog.get_logger(__name__)


class Supervisor:
    """`app_spec` is how its processes import `app`. They get `environment`, and write to the descriptor `output`.

    With a `task`, they work on no other.
    """

    def __init__(
        self,
        app: Fanout,
        app_spec: str,
        *,
        queues: Sequence[str] | None = None,
        processes: int = 1,
        threads: int = 8,
        environment: Mapping[str, str] | None = None,
        output: int | None = None,
        task: int | None = None,
    ) -> None:
        declared = sorted(app.broker.queues)
        if unknown := sorted(set(queues or ()) - set(declared)):
            raise InvalidInput(f"unknown queue {unknown[0]!r}; the app has: {', '.join(declared) or 'none'}", "queues")
        if not declared:
            raise InvalidInput(f"the app {app_spec!r} declares no job and no actor", "app")
        db = app.backend.unchecked
        self.tally = Tally()
        for cause in ("crashed", "hung", "stalled", "stopped"):
            self.tally.count(DEATHS, (cause,), 0)
        self._settings = app.backend.settings
        self._info = replace(app.broker.worker_info(sorted(set(queues or declared)), processes, threads), task=task)
        measuring.start_at_zero(self.tally, app.broker, self._info)
        self._lease = Lease(db, self._info, self._started, supervised=True)
        self._scheduler = Scheduler(app)
        self._stalls = Stalls(self._info.lease)
        count = partial(measuring.record_killed, self.tally, app.broker)
        self._recovery = Recovery(db, self._lease.worker_id, app.broker.policies(), count)
        self._source = tempfile.TemporaryFile()  # noqa: SIM115
        journal = sources.Journal(source := self._source.fileno())
        for file, lines in list(sources.kept.items()):
            journal.first(file, lines)
        self._spawn = partial(
            ProcessHandle,
            partial(ProcessOptions, app_spec, self._info.queues, threads, os.getpid(), self._lease.worker_id, source),
            {**os.environ, "FANOUT_DATABASE_URL": db.address.url, **(environment or {})},
            output,
        )
        self._handles: list[ProcessHandle] = []
        self._orphans = Orphans()
        self._grace: float | None = None
        self._ticking = threading.Lock()
        self._failed_starts = 0
        self._start_failure: Stall | None = None
        self._spawn_at = 0.0
        self._was_ready = False
        self._ticked_at = time.monotonic()

    @property
    def alive(self) -> bool:
        """Whether its loop is turning. The database has no part in this, so that an outage restarts no pod."""
        return time.monotonic() - self._ticked_at < 30

    @property
    def why_unready(self) -> str | None:
        """None if it holds its lease, has had all its processes running, can do its work, and is not draining."""
        if self._grace is not None:
            return "it is draining"
        if stall := self._lease.unusable_schema or self._stalls.current:
            return stall.message
        if not self._lease.held:
            return self._lease.complaint or "it holds no lease"
        return None if self._was_ready else "its processes are starting"

    @property
    def draining(self) -> bool:
        return self._grace is not None

    @property
    def stopped(self) -> bool:
        """Whether it has drained, and its processes have ended."""
        return self.draining and all(handle.process.returncode is not None for handle in list(self._handles))

    def stop(self, grace: float | None = None) -> None:
        """Drain: running items get `grace` seconds (FANOUT_GRACE). Safe in a signal handler, and from any thread."""
        self._grace = self._settings.grace if grace is None else grace
        for handle in list(self._handles):
            handle.shared.drain()

    def run(self) -> None:
        """Supervise until stopped and drained. The kernel kills the processes if the calling thread ends."""
        info = self._info
        log.info("worker_starting", queues=info.queues, processes=info.processes, threads=info.threads)
        self._lease.start()
        if info.task is None:
            self._scheduler.start()
        try:
            while self._handles or self._grace is None:
                if self._lease.fatal:
                    raise self._lease.fatal
                with self._ticking:
                    self._tick()
                time.sleep(_TICK)
        finally:
            self._scheduler.stop()
            for handle in self._handles:
                handle.kill()
                handle.process.wait()
            self._recovery.close(_LAST_WRITES)
            self._lease.stop()
            self._source.close()
        log.info("worker_stopped")

    def _started(self) -> dict[int, Collection[int]] | None:
        """For the lease's thread. An ended process counts until its runs are charged, or that has had a lease."""
        if not self._ticking.acquire(timeout=_TICK):
            return None
        try:
            overdue = time.monotonic() - self._info.lease
            had_time = (self._lease.in_touch_since() or math.inf) < overdue
            uncharged = self._recovery.uncharged(overdue if had_time else -math.inf)
            return {**uncharged, **{handle.id: handle.shared.started() for handle in self._handles}}
        finally:
            self._ticking.release()

    def _tick(self) -> None:
        now = self._ticked_at = time.monotonic()
        self._stalls.in_touch_since = self._lease.in_touch_since()
        if self._grace is not None and not self._lease.draining:
            self._lease.draining = True
            self._scheduler.stop()
            log.info("worker_draining", grace=self._grace)
        for handle in list(self._handles):
            ended = handle.process.poll() is not None
            handle.read_reports(self.tally)
            if ended:
                self._reap(handle, now)
            elif not handle.killed:
                self._watch(handle, now)
        self._orphans.collect(self._pids())
        active = [handle for handle in self._handles if not handle.retiring]
        ready = sum(handle.shared.ready for handle in active)
        recycling = sum(handle.shared.recycling for handle in active)
        if not self._was_ready and (ready == self._info.processes or recycling):
            self._was_ready = True
            log.info("worker_ready")
        if ready:
            self._start_failure = None
        troubles = [handle.trouble for handle in self._handles if handle.trouble]
        self._stalls.update(troubles, self._start_failure, starting=ready < self._info.processes)
        self._lease.stall = self._stalls.current
        # A replacement starts while the old process drains, but at most one for each.
        wanted = min(self._info.processes - len(active) + recycling, 2 * self._info.processes - len(self._handles))
        if self._grace is None and now >= self._spawn_at and not self._lease.unusable_schema:
            try:
                self._handles.extend(self._spawn() for _ in range(wanted))
            except OSError as error:
                log.error("process_not_started", error=str(error))
                self._back_off(now, str(error))

    def _watch(self, handle: ProcessHandle, now: float) -> None:
        # One that has never been ready holds nothing, and may as well go on trying.
        if handle.trouble and handle.shared.ready and (grace := self._stalls.grace_for(handle.trouble)) is not None:
            if not handle.retiring:
                log.warning("process_stalled", pid=handle.process.pid, reason=handle.trouble.message)
                self.tally.count(DEATHS, ("stalled",))
            handle.retire(min(grace, self._settings.grace))

        started = handle.shared.started()
        hung = _overdue(started, now)
        lost = bool(hung) or handle.shared.has_hung_call
        stuck = handle.stuck_for(now) > _STUCK
        if (lost or stuck) and not handle.retiring:
            log.warning("process_hung", pid=handle.process.pid, timed_out=len(hung))
            self.tally.count(DEATHS, ("hung",))
            handle.retire(self._settings.grace)
        elif self._grace is not None or handle.shared.draining or self._lease.unusable_schema:
            handle.retire(self._settings.grace if self._grace is None else self._grace)
            runs = handle.shared.runs().keys()
            # The grace period is for runs that can end and be stored, and not for a thread that keeps a process alive.
            held_up = bool(hung) and now - handle.shared.responded_at > UNWIND
            in_vain = handle.lasted("in vain", not runs or held_up or stuck, now) > max(2 * self._info.lease, _TO_EXIT)
            if now >= handle.kill_at or in_vain or (lost and hung == runs):
                if cut := runs - hung:
                    logs.warn_of_cut_runs(len(cut))
                handle.kill()

        if handle.stopped_for(now) > self._info.lease:
            log.warning("process_stopped", pid=handle.process.pid)
            self.tally.count(DEATHS, ("stopped",))
            handle.kill()

    def _reap(self, handle: ProcessHandle, now: float) -> None:
        self._handles.remove(handle)
        handle.close()
        self._orphans.kill(handle.id, self._pids())
        blame = _blame(handle, now)
        died = not handle.killed and (blame.crashed or handle.process.returncode or not handle.shared.draining)
        if died:
            log.error("process_died", pid=handle.process.pid, cause=blame.cause, in_flight=len(blame.crashed))
            self.tally.count(DEATHS, ("crashed",))
        if handle.shared.ready:
            self._failed_starts = 0
        else:
            self._back_off(now, blame.cause if died else None)
        self._recovery.process_ended(handle.id, blame)

    def _pids(self) -> set[int]:
        return {handle.process.pid for handle in self._handles}

    def _back_off(self, now: float, failure: str | None) -> None:
        if failure:
            self._start_failure = Stall("no_process", f"it cannot start a process: {failure}")
        self._failed_starts += 1
        self._spawn_at = now + reconnect_delay(self._failed_starts + 2, _SLOWEST_RESTART)


def _blame(handle: ProcessHandle, now: float) -> Blame:
    """A run that had finished is never to blame. If its outcome was not written yet, it runs again."""
    running = {token: deadline for token, deadline in handle.shared.started().items() if deadline}
    overdue = _overdue(running, now)
    # One handler that keeps the GIL or blocks the event loop makes its neighbours late too, and they look alike.
    several = len(running.keys() & handle.shared.runs().keys()) > 1
    stalled = {token for token in overdue if several and handle.shared.responded_at < running[token]}
    if handle.trouble and handle.trouble.cause == "lost_thread":  # A handler may have caused that, and may again.
        return Blame(overdue - stalled, stalled, running.keys(), handle.trouble.message)
    return Blame(overdue - stalled, stalled, () if handle.killed else running.keys(), handle.cause_of_death())


def _overdue(started: Mapping[int, float], now: float) -> set[int]:
    return {token for token, deadline in started.items() if 0 < deadline < now - UNWIND}
