"""One chaos run: start everything, deal tasks and faults, let the work end, and gather the evidence."""

import itertools
import random
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psycopg2

from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.store.connection.database import patiently
from fanout_core.upkeep import sweep
from tests.chaos import faults, workload
from tests.chaos.billing import BillingVendor
from tests.chaos.evidence import Evidence
from tests.chaos.pods import Pod
from tests.chaos.runlog import RunLog
from tests.chaos.sabotage import sabotage
from tests.support.batch_vendor import BatchVendor
from tests.support.fleet import Fleet
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import query, throwaway_server
from tests.support.proxy import Proxy

STUCK_AFTER = 60  # Seconds with no fault struck, or no outcome recorded, after which the run is called hung.
SWEEP_EVERY = 4
# Faults wait while the queue holds more messages. Or they would all be over before most of the items had begun.
MOST_WAITING = 30_000
# Ending one process of a parallel query makes the others log errors, so there are none. Slow statements are logged.
SERVER_SETTINGS = {"fsync": "on", "max_parallel_workers": 0, "log_min_error_statement": "panic"}
SERVER_SETTINGS |= {"log_min_duration_statement": "2s"}
UNFINISHED = """SELECT count(*) FILTER (WHERE closed_at IS NULL OR finishing), sum(succeeded + failed + cancelled)
                FROM fanout.task"""


@dataclass(frozen=True)
class Options:
    """`pods` has each pod's number of processes, and `gap` is the mean of the seconds between faults.

    The `busy` queues are kept full of slow work, and the others get one slow task each.
    """

    seed: int = 1
    items: int = 100_000
    faults: int = 200
    failovers: int = 0
    sabotage: str | None = None
    lease: float = 4
    grace: float = 2
    pods: tuple = (2, 2, 1, 1)
    gap: float = 0.3
    busy: tuple = tuple(workload.SLOW_WORK)


class Repeater(threading.Thread):
    """Calls a function every few seconds, whenever the database answers, and keeps what it returns."""

    def __init__(self, seconds, function):
        super().__init__(daemon=True)
        self.results = []
        self._seconds = seconds
        self._function = function
        self._closed = threading.Event()
        self._error = None
        self.start()

    def run(self):
        try:
            while not self._closed.wait(self._seconds):
                with suppress(psycopg2.OperationalError, DatabaseUnavailable):
                    self.results.append(self._function())
        except Exception as error:
            self._error = error

    def close(self):
        self._closed.set()
        self.join()
        if self._error:
            raise self._error


def run_chaos(options, folder, progress=None):
    """Returns the Evidence. Every log is left in `folder`."""
    with ExitStack() as stack:
        server = stack.enter_context(throwaway_server(**SERVER_SETTINGS))
        stack.callback(lambda: (folder / "postgres.log").write_text(server.log_text()))
        fleet = Fleet(server.url, folder)
        stack.callback(fleet.client.close)
        fleet.client.migrate()
        query(server.url, Path(__file__).with_name("ledger.sql").read_text())
        if options.sabotage:
            sabotage(server.url, options.sabotage)

        vendor = stack.enter_context(closing(BillingVendor(options.seed)))
        shop = stack.enter_context(closing(BatchVendor()))
        fleet.environment["BATCH_VENDOR"] = shop.url
        pods = _start_pods(stack, options, fleet, vendor)
        run_log = RunLog(Path(fleet.environment["RUN_LOG"]))
        users = stack.enter_context(closing(workload.Users(fleet.client, options.seed)))
        dealt = faults.deal(options.seed, options.faults, options.failovers)
        injector = faults.Injector(server, fleet.client.backend.db, pods, run_log, options.lease, dealt)
        stack.callback(injector.close)
        sampler = stack.enter_context(closing(Repeater(1, lambda: fleet.miscounted(closed_within="10 s"))))
        own = stack.enter_context(closing(fleet.client.backend.db.with_pool(1)))
        sweeper = stack.enter_context(closing(Repeater(SWEEP_EVERY, lambda: sweep(own, stuck_after=STUCK_AFTER))))

        began = time.time()
        violations = [*_deal(options, users, injector, progress), *_let_work_end(options, fleet, users)]
        seconds = time.time() - began
        sweeper.close()
        violations += [*injector.violations, *_stop_pods(pods)]
        sampler.close()
        run_log.catch_up()
        return Evidence(
            url=server.url,
            options=options,
            seconds=seconds,
            orders=users.orders,
            faults=injector.struck,
            run_log=run_log,
            charges=vendor.charges(),
            samples=[*sampler.results, fleet.miscounted()],
            sweeps=sweeper.results,
            worker_logs=[(command.pid, command.stderr) for pod in pods for command in pod.commands],
            postgres_log=server.log_text(),
            seen_live=violations,
            shop=shop,
        )


def _start_pods(stack, options, fleet, vendor):
    environment = fleet.environment | {
        "FANOUT_APP": "tests.chaos.app:app",
        "FANOUT_LEASE": str(options.lease),
        "FANOUT_GRACE": str(options.grace),
        "VENDOR_URL": vendor.url,
    }
    # By default PgBouncer refuses its clients for 15 s once it has failed to reach Postgres.
    pooled = stack.enter_context(pgbouncer(fleet.url, server_login_retry=0.1, default_pool_size=40))
    routes = itertools.cycle([(fleet.url, {}), (pooled, {"FANOUT_LISTEN_URL": fleet.url})])
    pods = []
    for (number, processes), (url, settings) in zip(enumerate(options.pods), routes, strict=False):
        pod = Pod(f"pod{number}", stack.enter_context(Proxy(url)), processes, environment | settings, fleet.folder)
        pods.append(stack.enter_context(closing(pod)))
        pod.start()
    for pod in pods:
        pod.worker.wait_for_log("worker_ready")
    return pods


def _deal(options, users, injector, progress):
    """A task goes in just before each fault, so that faults also meet listing, dispatching and prefetched sets."""
    rng = random.Random(f"gaps {options.seed}")
    orders = workload.plan(options.seed, options.items, max(options.faults, 2))
    per_fault = len(orders) / options.faults
    began = time.monotonic()
    supplied_at = waited = 0

    def pass_time(seconds):
        nonlocal supplied_at
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until:
            if now - supplied_at > 0.25:
                supplied_at = now
                with suppress(DatabaseUnavailable):
                    users.keep_busy(options.busy)
            time.sleep(0.02)

    # In this order: a fault that missed is put back before it ends.
    while not injector.idle() or injector.waiting:
        if not injector.waiting:
            pass_time(0.1)
            continue
        # The wait for the last one's victim counts towards the gap.
        gap, lead = rng.uniform(0, 2 * options.gap) - waited, rng.uniform(0, 0.4)
        pass_time(gap - lead)
        full_at = time.monotonic()
        while users.messages > MOST_WAITING:
            if time.monotonic() - full_at > STUCK_AFTER:
                injector.close()
                yield f"for {STUCK_AFTER} s the queue held more than {MOST_WAITING:,} messages"
                return
            pass_time(0.1)
        while len(orders) > per_fault * max(options.faults - len(injector.struck) - 1, 0):
            users.submit(orders.pop())
        pass_time(min(gap, lead))
        due_at = time.monotonic()
        while not injector.strike_next():
            if time.monotonic() - due_at > STUCK_AFTER:
                injector.close()
                yield f"for {STUCK_AFTER} s no worker ran anything for {injector.waiting[0].kind} to hit"
                return
            pass_time(0.05)
        waited = time.monotonic() - due_at
        if progress and len(injector.struck) % 20 == 0:
            print(
                f"{time.monotonic() - began:.0f} s: {len(injector.struck)} faults, {len(users.orders)} tasks",
                file=sys.stderr,
                flush=True,
            )


def _let_work_end(options, fleet, users):
    last, moved_at = None, time.monotonic()
    while True:
        steered = users.done()
        [state] = patiently(lambda: fleet.client.backend.db.rows(UNFINISHED))
        if steered and state[0] == 0:
            return
        if steered and options.failovers:  # Their resumes may have been forgotten.
            for (task,) in fleet.query("SELECT id::text FROM fanout.task WHERE state = 'paused' AND parent_id IS NULL"):
                fleet.client.task(task).resume(budget={})
        if state != last:
            last, moved_at = state, time.monotonic()
        elif time.monotonic() - moved_at > STUCK_AFTER:
            yield f"{state[0]} tasks made no progress for {STUCK_AFTER} s"
            return
        time.sleep(0.2)


def _stop_pods(pods):
    for pod in pods:
        if pod.worker.process.poll() is not None:
            yield f"the worker {pod.worker.pid} ended by itself"
        pod.worker.process.terminate()
    for pod in pods:
        if status := pod.worker.wait():
            yield f"the worker {pod.worker.pid} exited with status {status} after SIGTERM"
