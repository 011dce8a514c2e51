"""The faults, and the seeded order in which they are dealt."""

import math
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import psutil
import psycopg2

from fanout_core.model.errors import DatabaseUnavailable
from tests.chaos.pods import Pod
from tests.support.postgres import cut_off, query, throwaway_server
from tests.support.processes import is_running
from tests.support.waiting import wait_until

# What each kind takes hold of, and how many of it a deck has. Postgres is down for the whole of its faults, and a
# lapsed lease is reclaimed only after a lease without one, so those are the rarest.
KINDS = {
    "kill_process": ("process", 5),
    "term_process": ("process", 3),
    "stop_process": ("process", 5),
    "kill_supervisor": ("worker", 1),
    "term_supervisor": ("worker", 2),
    "stop_supervisor": ("worker", 4),
    "kill_pod": ("worker", 1),
    "stop_pod": ("worker", 4),
    "stall": ("network", 8),
    "drop": ("network", 12),
    "lose_reply": ("network", 20),
    "end_backends": ("backends", 8),
    "outage": ("provider", 2),
    "restart_fast": ("server", 1),
    "restart_immediate": ("server", 1),
    "crash": ("server", 1),
}
REPLIES = [b"settle_and_claim"] * 4 + [b"record_spending"] * 2 + [b"sync_limits", b"save_step", b"store_listed"]
REPLIES += [b"record_logs", b"fanout.worker", b"attach_subtask", b"DELETE FROM fanout.outbox"]
OUTAGE_ERRORS = 7  # Enough to hold the limit, and to fail a probe.
LOOK_AHEAD = 8  # So many faults may pass one that has no victim yet.
BRIEF = 0.3  # The most that a brief stop or stall lasts, in leases. It must cost nothing.
LONGEST = 6  # The most that a long one waits to be noticed, in leases. Each restart of Postgres sets that back by one.


@dataclass
class Fault:
    """`worker` and `pid` are the supervisor and the process that it was aimed at, if any.

    `ended` is infinite if its victim does not outlive it. It has `landed` if its victim was running a handler.
    """

    kind: str
    long: bool
    seed: int
    worker: int | None = None
    pid: int | None = None
    began: float = math.inf
    ended: float = math.inf
    landed: bool = False

    @cached_property
    def rng(self):
        return random.Random(self.seed)

    @property
    def name(self):
        lasts = self.kind.startswith(("stop", "stall"))
        return self.kind + (("_long" if self.long else "_brief") if lasts else "")

    @property
    def target(self):
        return "server" if self.kind == "failover" else KINDS[self.kind][0]

    @property
    def needs_a_peer(self):
        """Whether it takes a whole worker away, so that another must be there to take over."""
        return self.name == "stall_long" or (self.target == "worker" and not self.name.endswith("brief"))

    def hits(self, run):
        return self.worker in (None, run.worker) and self.pid in (None, run.pid)


def deal(seed, count, failovers=0):
    """First one of each kind, with stops and stalls that outlast the lease, and then shuffled decks."""
    rng = random.Random(f"faults {seed}")
    cards = rng.sample([(kind, True) for kind in KINDS], len(KINDS))
    deck = [(kind, copy == 0) for kind, (_, copies) in KINDS.items() for copy in range(copies)]
    while len(cards) < count:
        cards += rng.sample(deck, len(deck))
    cards = cards[:count]
    for number in range(failovers, 0, -1):
        cards.insert(number * count // (failovers + 1), ("failover", True))
    return [Fault(kind, long, rng.getrandbits(64)) for kind, long in cards]


class Injector:
    """Each fault runs on a thread of its own, so they overlap. One that finds nothing running is dealt again."""

    def __init__(self, server, db, pods, run_log, lease, faults):
        self.waiting = list(faults)
        self.struck = []
        self.violations = []
        self._server = server
        self._db = db
        self._pods = pods
        self._run_log = run_log
        self._lease = lease
        self._locks = {target: threading.Lock() for target in ("server", "backends", "provider")}
        self._threads = ThreadPoolExecutor(2 * len(pods) + len(self._locks))
        self._futures = []

    def strike_next(self):
        """Begin the next fault that has a victim which is running something. Returns whether it did."""
        running = self._run_log.catch_up()
        processes_of = cache(Pod.processes)
        return any(self._try(fault, running, processes_of) for fault in self.waiting[:LOOK_AHEAD])

    def _try(self, fault, running, processes_of):
        target = fault.target
        if fault.kind in ("lose_reply", "end_backends") and self._locks["server"].locked():
            return False  # It would find no statement.
        for pod in random.Random(fault.seed).sample(self._pods, len(self._pods)):
            if fault.needs_a_peer and not any(other.is_well for other in self._pods if other is not pod):
                continue
            if fault.kind == "lose_reply" and pod.signals.locked():
                continue  # It may be sending nothing.
            lock = self._locks.get(target) or (pod.network if target == "network" else pod.signals)
            processes = {} if lock.locked() else processes_of(pod)
            busy = [run.pid for run in running if run.pid in processes]
            if busy and lock.acquire(blocking=False):
                fault.worker = None if target in self._locks else pod.worker.pid
                fault.pid = busy[-1] if target == "process" else None
                self.waiting.remove(fault)
                self.struck.append(fault)
                self._futures.append(self._threads.submit(self._strike, fault, pod, processes, lock))
                return True
        return False

    def idle(self):
        """Whether no fault is under way. An error in one is raised here."""
        for future in [future for future in self._futures if future.done()]:
            self._futures.remove(future)
            future.result()
        return not self._futures

    def close(self):
        self._threads.shutdown()

    def _strike(self, fault, pod, processes, lock):
        try:
            with suppress(psutil.NoSuchProcess):
                self._begin(fault, processes)
                getattr(self, f"_{fault.kind}")(fault, pod, processes.get(fault.pid))
            if not fault.landed:
                self.waiting.append(Fault(fault.kind, fault.long, fault.seed + 1))
        finally:
            lock.release()

    def _begin(self, fault, processes):
        running = self._run_log.catch_up()
        fault.began = time.time()
        fault.landed = any(fault.hits(run) and run.pid in processes for run in running)

    def _hold(self, fault, given_up):
        """A long fault ends soon after its victim is given up, so that late results race with their replacements."""
        if fault.long:
            deadline = time.monotonic() + LONGEST * self._lease
            time.sleep(self._lease * 0.8)
            while time.monotonic() < deadline and not given_up():
                time.sleep(0.1)
        time.sleep(fault.rng.uniform(0.1, 1) * BRIEF * self._lease)

    def _hold_worker(self, fault):
        def reclaimed():
            with suppress(DatabaseUnavailable):
                return not self._db.rows("SELECT 1 FROM fanout.worker WHERE pid = %(pid)s", {"pid": fault.worker})

        self._hold(fault, reclaimed)

    def _kill_process(self, fault, pod, process):
        process.kill()

    def _term_process(self, fault, pod, process):
        process.terminate()

    def _stop_process(self, fault, pod, process):
        process.suspend()
        try:
            self._hold(fault, lambda: not is_running(process))
        finally:
            process.resume()
        fault.ended = time.time()

    def _kill_supervisor(self, fault, pod, _):
        processes = pod.processes().values()
        pod.worker.process.kill()
        try:
            wait_until(lambda: not any(map(is_running, processes)))
        except AssertionError:
            self.violations.append(f"a process outlived its supervisor {fault.worker}")
            pod.worker.signal_all(signal.SIGKILL)
        pod.replace()

    def _term_supervisor(self, fault, pod, _):
        if status := pod.worker.terminate():
            self.violations.append(f"the worker {fault.worker} exited with status {status} after SIGTERM")
        pod.replace()

    def _stop_supervisor(self, fault, pod, _):
        pod.worker.process.send_signal(signal.SIGSTOP)
        self._hold_worker(fault)
        pod.worker.process.send_signal(signal.SIGCONT)
        fault.ended = time.time()

    def _kill_pod(self, fault, pod, _):
        pod.worker.signal_all(signal.SIGKILL)
        pod.replace()

    def _stop_pod(self, fault, pod, _):
        pod.worker.signal_all(signal.SIGSTOP)
        self._hold_worker(fault)
        pod.worker.signal_all(signal.SIGCONT)
        fault.ended = time.time()

    def _stall(self, fault, pod, _):
        pod.proxy.stall()
        self._hold_worker(fault)
        pod.proxy.resume()
        fault.ended = time.time()

    def _drop(self, fault, pod, _):
        pod.proxy.drop()
        fault.ended = time.time()

    def _lose_reply(self, fault, pod, _):
        # If no such statement comes soon, the commonest takes its place.
        markers = [fault.rng.choice(REPLIES), REPLIES[0]]
        lost = any(pod.proxy.lose_reply_to(marker).wait(self._lease / 4) for marker in markers)
        self._begin(fault, pod.processes())
        fault.ended = fault.began
        fault.landed &= lost

    def _end_backends(self, fault, *_):
        """Ends those that are in a statement, and about half of the rest."""
        ended = []
        with suppress(psycopg2.Error):
            ended = query(
                self._server.url,
                """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                   WHERE application_name = 'fanout' AND (state = 'active' OR pid %% 2 = %s)""",
                [fault.rng.randrange(2)],
            )
        fault.landed &= (True,) in ended
        fault.ended = time.time()

    def _outage(self, fault, *_):
        mark, before = self._run_log.path.with_name("outage"), self._run_log.outage_errors
        mark.touch()
        while self._run_log.outage_errors - before < OUTAGE_ERRORS and time.time() - fault.began < self._lease:
            time.sleep(0.2)
            self._run_log.catch_up()
        mark.unlink()
        fault.landed = self._run_log.outage_errors > before
        fault.ended = time.time()

    def _restart_fast(self, fault, *_):
        self._restart(fault, "fast")

    def _restart_immediate(self, fault, *_):
        self._restart(fault, "immediate")

    def _restart(self, fault, mode):
        """One in three stays down for longer than a lease, which must not look like every worker dying."""
        self._server.stop(mode)
        time.sleep(fault.rng.choice([0, 0, 1.2 * self._lease]))
        self._server.start()
        fault.ended = time.time()

    def _crash(self, fault, *_):
        self._server.crash()
        fault.ended = time.time()

    def _failover(self, fault, *_):
        """A replica that lacks the last commits is promoted, and takes over the primary's address."""
        primary = self._server
        with throwaway_server(replica_of=primary) as replica:
            cut_off(replica, primary)
            time.sleep(fault.rng.uniform(0.2, 1))
            primary.stop("immediate")
            query(replica.url, "SELECT pg_promote()")
            replica.stop()
            shutil.rmtree(primary.postgres.data_folder)
            replica.postgres.data_folder.rename(primary.postgres.data_folder)
        primary.start()
        fault.ended = time.time()
