"""A supervised process: one Dramatiq Worker, until it is told to drain."""

import asyncio
import ctypes
import faulthandler
import io
import json
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import dramatiq
from dramatiq.asyncio import get_event_loop_thread

from fanout_core.runtime.shared_state import Host, SharedState
from fanout_core.supervisor import subprocesses
from fanout_core.supervisor.loading import load_app
from fanout_core.supervisor.recycling import Recycling
from fanout_core.supervisor.self_check import SelfCheck
from fanout_core.telemetry import logs, sources, traces
from fanout_core.telemetry.tally import Tally

_TICK = 0.1
_RESPOND_EVERY = 0.5  # Seconds. Several fit in the time that the supervisor gives a timed-out run to unwind.
_PR_SET_PDEATHSIG = 1
_OPEN_FILES = 65_536
_FOREVER_MS = 2**31  # It is the supervisor that ends the grace period.


@dataclass(frozen=True)
class ProcessOptions:
    """What a supervisor passes to a process, as JSON in its first argument."""

    app: str
    queues: list[str]
    threads: int
    supervisor_pid: int
    worker_id: int
    source_descriptor: int
    process_id: int
    shared_descriptor: int
    report_descriptor: int


def main() -> None:
    options = ProcessOptions(**json.loads(sys.argv[1]))
    if sys.platform == "linux":
        # The kernel can end this process with its supervisor even while a handler holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _end_if_orphaned(options)
    faulthandler.enable()
    _allow_open_files()
    shared, tally = SharedState(options.shared_descriptor), Tally()
    os.set_inheritable(options.report_descriptor, False)

    for stream in (sys.stdout, sys.stderr):
        # `print` writes a line in pieces, between which another thread's or process's would land.
        cast(io.TextIOWrapper, stream).reconfigure(line_buffering=True, write_through=False)
    subprocesses.start_in_own_groups()
    _pass_over_ctrl_c()
    sources.follow(sources.Journal(options.source_descriptor))
    app = load_app(options.app)
    _pass_over_ctrl_c()  # The app may have set its own handler.
    app.broker.add_middleware(subprocesses.EndSubprocesses())
    app.broker.add_middleware(Recycling(shared, app.backend.settings))
    logs.configure(app.backend.settings)
    app.broker.host = Host(options.worker_id, options.process_id, shared, tally)
    signal.signal(signal.SIGTERM, lambda *_: shared.drain())
    # A handler's fork has the shared state too. A multiprocessing pool ends its forks with SIGTERM, and waits for them.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    app.broker.emit_after("process_boot")
    worker = dramatiq.Worker(app.broker, queues=options.queues, worker_threads=options.threads, worker_timeout=200)
    earlier = set(threading.enumerate())
    worker.start()
    session, loop_thread = app.broker.session, get_event_loop_thread()
    assert session is not None and loop_thread is not None
    loop_thread.loop.call_soon_threadsafe(_keep_responding, shared)
    own = [each for each in set(threading.enumerate()) - earlier if each.name.startswith("fanout-")]
    check = SelfCheck([*own, loop_thread, *worker.workers, *worker.consumers.values()], app.backend.settings.lease)
    reported = None

    with os.fdopen(options.report_descriptor, "w") as reports:

        def tick() -> None:
            nonlocal reported
            time.sleep(_TICK)
            _end_if_orphaned(options)
            counts, trouble = tally.take(), check.trouble(shared.draining)
            if counts or trouble != reported:
                print(json.dumps([counts, reported := trouble]), file=reports, flush=True)

        while not shared.draining:
            tick()
            if shared.recycling and not session.dispatcher.active_claims.held:
                shared.drain()
        stopping = threading.Thread(target=worker.stop, args=(_FOREVER_MS,), daemon=True)
        stopping.start()
        while stopping.is_alive() or session.dispatcher.active_claims.held:
            tick()
        tick()
    traces.flush()  # The SDK's own flush at exit waits for any thread that a handler has left behind.


def _allow_open_files() -> None:
    """Each call in flight has a socket, and the usual 1,024 would fail items that `per_process` allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _pass_over_ctrl_c() -> None:
    """It is the supervisor's to act on. Were it ignored outright, every subprocess would ignore SIGINT too."""
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.siginterrupt(signal.SIGINT, False)


def _end_if_orphaned(options: ProcessOptions) -> None:
    if os.getppid() != options.supervisor_pid:
        os._exit(1)


def _keep_responding(shared: SharedState) -> None:
    shared.respond()
    asyncio.get_running_loop().call_later(_RESPOND_EVERY, _keep_responding, shared)
