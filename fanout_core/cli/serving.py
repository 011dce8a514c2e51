"""`fanout serve` and `fanout dev`."""

import os
import signal
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import structlog
import typer

from fanout_core import upkeep
from fanout_core.api import Fanout
from fanout_core.cli import options, reloading
from fanout_core.cli.display import say
from fanout_core.cli.local import local_workers
from fanout_core.files import uploads
from fanout_core.model.errors import FanoutError
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.store.connection.database import Database
from fanout_core.supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from fanout_core.server import Server

_KEEPALIVE = 10.0  # Seconds. Proxies and load balancers give up on a silent stream after 30 to 60.
_SWEEP_EVERY = 60.0
_TICK = 0.1

Host = Annotated[str, typer.Option(help="The address to listen on. Beyond loopback it needs FANOUT_API_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")]

log = structlog.get_logger(__name__)


def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    keepalive: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="How often an event stream shows it is alive.")
    ] = _KEEPALIVE,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Serve the HTTP API and the web page, until SIGTERM or Ctrl-C."""
    with options.open_app(app_spec, wait=False, service=True) as app:
        server = _server(app, host, port, keepalive)
        _ = app.backend.unchecked.address  # A database that is away may come back, but a missing URL will not.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        with server.running() as serving:
            serving.result()


def dev(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    processes: options.Processes = options.DEFAULT_PROCESSES,
    threads: options.Threads = options.DEFAULT_THREADS,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Run the database, workers, the sweeper and the web page, until Ctrl-C. An edit of the app reloads them."""
    if rooted_here := not os.environ.get("FANOUT_DOCUMENTS_ROOT"):
        os.environ["FANOUT_DOCUMENTS_ROOT"] = str(Path.cwd())
    os.environ["FANOUT_UPLOADS"] = os.environ.get("FANOUT_UPLOADS") or str(Path(uploads.DEFAULT_ROOT).absolute())
    with options.open_app(app_spec) as app:
        edits, reload = reloading.Edits(app_spec), threading.Event()
        server = _server(app, host, port, _KEEPALIVE)
        app.backend.prepare()
        # Its address is fixed, so that a sweep that outlasts the command cannot start the embedded database again.
        address = app.backend.unchecked.address
        sweeper_db, ended = Database(lambda: address), threading.Event()
        with local_workers(app, app_spec, None, processes, threads) as workers, server.running() as serving:
            threading.Thread(
                target=_keep_sweeping, args=(sweeper_db, ended), name="fanout-sweeper", daemon=True
            ).start()
            if rooted_here:
                say(f"Documents are read only under {Path.cwd()}; FANOUT_DOCUMENTS_ROOT changes that.")
            say(f"Fanout is at {server.url} until Ctrl-C.", "green")
            while not (workers.draining or serving.done() or edits.call_for_reload()):
                time.sleep(_TICK)
            if not (workers.draining or serving.done()):
                _drain_for(reload, workers)
            ended.set()
            if not reload.is_set():
                grace = app.backend.settings.grace
                say(f"Stopping. Running items get {grace:g} s to finish; Ctrl-C again hands them back now.")
    if reload.is_set():
        reloading.restart(urlsplit(server.url).port or port)


def _drain_for(reload: threading.Event, workers: Supervisor) -> None:
    """The page stays up while running items finish. A signal turns the reload into an ordinary stop."""

    def call_off(number: int, frame: FrameType | None) -> None:
        if reload.is_set():
            reload.clear()
        elif callable(handler := usual[number]):
            handler(number, frame)

    reload.set()
    usual: dict[int, object] = {number: signal.signal(number, call_off) for number in (signal.SIGINT, signal.SIGTERM)}
    workers.stop()
    say("The code has changed. Reloading once the running items have finished.")
    while reload.is_set() and not workers.stopped:
        time.sleep(_TICK)


def _keep_sweeping(db: Database, ended: threading.Event) -> None:
    while not ended.is_set():
        try:
            upkeep.sweep(db)
        except FanoutError as error:
            if not ended.is_set():
                log.warning("sweep_failed", error=str(error))
        ended.wait(_SWEEP_EVERY)


def _server(app: Fanout, host: str, port: int, keepalive: float) -> "Server":
    if not all(map(find_spec, ("fastapi", "python_multipart", "sse_starlette", "uvicorn"))):
        raise FanoutError("the server needs its extra: pip install 'fanout-core[server]'")
    from fanout_core.server import Server

    return Server(app, host, port, keepalive)
