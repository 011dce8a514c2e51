"""`fanout migrate`, `fanout worker` and `fanout workers`."""

import os
import time
from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated

import structlog
import typer

from fanout_core.cli import display, options
from fanout_core.cli.local import stopping_on_signals
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.model.parsing import parse_size
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.store.connection.database import Database
from fanout_core.store.migration import schema
from fanout_core.store.operation import overview
from fanout_core.supervisor.health import serving_health
from fanout_core.supervisor.supervisor import Supervisor

_MIGRATE_RETRY = 1.0  # Seconds: little beside the start of a pod, and no flood of connections.


def migrate(
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for the database.")] = 0,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Create or upgrade the schema `fanout`. Safe to run again, and from several pods at once."""
    with options.open_app(app_spec, wait=not wait) as app:
        changed = _migrate_within(app.backend.unchecked, wait)
    display.show(f"Migrated the schema to revision {schema.REVISION}." if changed else "The schema is up to date.")


def worker(
    queues: Annotated[str | None, typer.Option(metavar="A,B", help="Only these queues.")] = None,
    processes: options.Processes = options.DEFAULT_PROCESSES,
    threads: options.Threads = options.DEFAULT_THREADS,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Serve /healthz, /readyz and /metrics.")] = None,
    host: Annotated[str, typer.Option(help="The address for --port.")] = "0.0.0.0",
    max_items_per_process: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Replace a process after this many items.")
    ] = None,
    max_memory_per_process: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Replace a process that holds more than this, such as 512Mi.")
    ] = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Run items until SIGTERM or Ctrl-C, then drain."""
    names = [name.strip() for name in (queues or "").split(",") if name.strip()]
    if max_items_per_process is not None:
        os.environ["FANOUT_MAX_ITEMS_PER_PROCESS"] = str(max_items_per_process)
    if max_memory_per_process is not None:
        os.environ["FANOUT_MAX_MEMORY_PER_PROCESS"] = str(parse_size(max_memory_per_process))
    with options.open_app(app_spec, wait=False, service=True) as app:
        supervisor = Supervisor(app, app_spec, queues=names, processes=processes, threads=threads)
        with stopping_on_signals(supervisor), serving_health(supervisor, host, port) if port else nullcontext():
            supervisor.run()


def workers(as_json: options.AsJson = False, app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """List the live workers, with the version of each and whether it can do its work."""
    with options.open_app(app_spec) as app:
        found = overview.workers(app.backend.db)
    if as_json:
        display.show(dumps([asdict(each) | {"started_at": each.started_at.isoformat()} for each in found]))
    elif found:
        rows = [(w.host, w.pid, w.version, w.revision, _served(w), w.running, _state(w)) for w in found]
        display.print_table(["host", "pid", "version", "schema", "queues", "running", "state"], rows)
    else:
        display.say("No worker is live.")


def _served(worker: overview.WorkerStatus) -> str:
    return f"only task {worker.task}" if worker.task else ", ".join(worker.queues)


def _state(worker: overview.WorkerStatus) -> str:
    if worker.stall:
        return f"stalled: {worker.stall}"
    return "draining" if worker.draining else "active"


def _migrate_within(db: Database, seconds: float) -> bool:
    give_up_at, said = time.monotonic() + seconds, None
    while True:
        try:
            return schema.migrate(db)
        except DatabaseUnavailable as error:
            if not time.monotonic() < give_up_at:
                raise
            if str(error) != said:
                said = str(error)
                structlog.get_logger(__name__).warning("waiting_for_database", error=said)
            time.sleep(_MIGRATE_RETRY)
