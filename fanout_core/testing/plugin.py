"""The pytest fixtures. pytest finds them through an entry point; all that is heavy is imported at first use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fanout_core.api import Fanout


@pytest.fixture(scope="session")
def _fanout_server() -> Iterator[str]:
    from fanout_core.testing.throwaway import throwaway_server

    with throwaway_server() as url:
        yield url


@pytest.fixture
def fanout_worker(_fanout_server: str) -> Iterator[Callable[..., None]]:
    """Call `fanout_worker(app)` to run the app's jobs until the test ends, on an empty database of the test's own.

    The database that the app or FANOUT_DATABASE_URL names is never touched.
    """
    from fanout_core.testing.throwaway import worker_on

    with ExitStack() as stack:

        def start(app: "Fanout", threads: int = 8, *, answers: object = None) -> None:
            stack.enter_context(worker_on(_fanout_server, app, threads, answers))

        yield start
