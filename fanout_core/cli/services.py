"""`fanout migrate` and `fanout worker`."""

from contextlib import nullcontext
from typing import Annotated

import typer

from fanout_core.cli import options
from fanout_core.cli.local import stopping_on_signals
from fanout_core.store import schema
from fanout_core.vocabulary.settings import DEFAULT_APP
from fanout_core.worker.health import serving_health
from fanout_core.worker.supervisor import Supervisor


def migrate(app_spec: options.AppSpec = DEFAULT_APP) -> None:
    """Create or upgrade the schema `fanout`. Safe to run again, and from several pods at once."""
    with options.open_app(app_spec) as app:
        changed = schema.migrate(app.backend.unchecked)
    print(f"Migrated the schema to revision {schema.REVISION}." if changed else "The schema is up to date.")


def worker(
    queues: Annotated[str | None, typer.Option(metavar="A,B", help="Only these queues.")] = None,
    processes: options.Processes = options.DEFAULT_PROCESSES,
    threads: options.Threads = options.DEFAULT_THREADS,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Serve /healthz, /readyz and /metrics.")] = None,
    host: Annotated[str, typer.Option(help="The address for --port.")] = "0.0.0.0",
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Run items until SIGTERM or Ctrl-C, then drain."""
    names = [name.strip() for name in (queues or "").split(",") if name.strip()]
    with options.open_app(app_spec) as app:
        supervisor = Supervisor(app, app_spec, queues=names, processes=processes, threads=threads)
        with stopping_on_signals(supervisor), serving_health(supervisor, host, port) if port else nullcontext():
            supervisor.run()
