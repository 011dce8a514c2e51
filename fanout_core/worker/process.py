"""A supervised process: one Dramatiq Worker, until it is told to drain."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass

import dramatiq

from fanout_core import actors
from fanout_core.broker.board import Board
from fanout_core.broker.exchange import Host
from fanout_core.telemetry import logs
from fanout_core.telemetry.tally import Tally
from fanout_core.worker.loading import load_app

_TICK = 0.1
_PR_SET_PDEATHSIG = 1
_FOREVER_MS = 2**31  # It is the supervisor that ends the grace period.


@dataclass(frozen=True)
class Orders:
    """What a supervisor passes to a process, as JSON in its first argument."""

    app: str
    queues: list[str]
    threads: int
    supervisor_pid: int
    worker_id: int
    process_id: int
    board_descriptor: int
    report_descriptor: int


def main() -> None:
    orders = Orders(**json.loads(sys.argv[1]))
    if sys.platform == "linux":
        # The kernel can end this process with its supervisor even while a handler holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    board, tally = Board(orders.board_descriptor), Tally()
    os.set_inheritable(orders.report_descriptor, False)

    app = load_app(orders.app)
    logs.configure(app.backend.settings)
    actors.install(app)
    app.broker.host = Host(orders.worker_id, orders.process_id, board, tally)
    signal.signal(signal.SIGTERM, lambda *_: board.drain())
    app.broker.emit_after("process_boot")
    worker = dramatiq.Worker(app.broker, queues=orders.queues, worker_threads=orders.threads, worker_timeout=200)
    worker.start()
    session = app.broker.session
    assert session is not None

    with os.fdopen(orders.report_descriptor, "w") as reports:

        def tick() -> None:
            time.sleep(_TICK)
            if os.getppid() != orders.supervisor_pid:
                os._exit(1)
            if counts := tally.take():
                print(json.dumps(counts), file=reports, flush=True)

        while not board.draining:
            tick()
        stopping = threading.Thread(target=worker.stop, args=(_FOREVER_MS,), daemon=True)
        stopping.start()
        while stopping.is_alive() or session.exchange.holdings.held:
            tick()
        tick()
