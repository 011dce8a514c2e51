"""Running an app's jobs in this process, on a Postgres that is deleted afterwards."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from fanout_core.api import Fanout
from fanout_core.embedded import embedded_database
from fanout_core.model.errors import InvalidInput
from fanout_core.store.migration.temporary_database import temporary_database
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing.answers import stand_in


@contextmanager
def throwaway_worker(app: Fanout, threads: int = 8, *, answers: object = None) -> Iterator[None]:
    """For the length of the block, point the app at a new, empty Postgres and run its jobs on `threads` threads.

    The database that the app or FANOUT_DATABASE_URL names is never touched. It needs the extra `embedded`.
    With `answers`, as for an ItemRun, the app's providers send nothing.
    """
    with throwaway_server() as server, worker_on(server, app, threads, answers):
        yield


@contextmanager
def throwaway_server() -> Iterator[str]:
    """Yield the URL of a new server, which also stops if this process is killed."""
    with tempfile.TemporaryDirectory(prefix="fanout-") as folder, embedded_database(Path(folder)) as url:
        yield url


@contextmanager
def worker_on(server: str, app: Fanout, threads: int, answers: object) -> Iterator[None]:
    """Run the app on a new database of that throwaway server."""
    if app.broker.session is not None:
        raise InvalidInput("this app already has a running worker")
    answering = patch.object(app.catalog, "stand_in", None if answers is None else stand_in(answers))
    with temporary_database(server) as url, redirected(app, url), answering:
        app.migrate()
        with inline_worker(app, threads):
            yield


@contextmanager
def redirected(app: Fanout, url: str) -> Iterator[None]:
    """Point the app at `url` for the length of the block, even if it is closed and used again meanwhile."""

    def forget() -> None:
        app.close()
        vars(app.backend).pop("settings", None)

    with ExitStack() as stack:
        stack.callback(forget)
        # The variables cover any other app that the code under test makes, and the commands that it starts.
        for name in ("FANOUT_DATABASE_URL", "FANOUT_LISTEN_URL"):
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, url)
        stack.enter_context(patch.multiple(app.backend, _database_url=url, _listen_url=url))
        forget()
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
