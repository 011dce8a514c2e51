from contextlib import closing

import pytest

from fanout_core.telemetry.cluster import ClusterCollector
from tests.support.by_hand import HandWorker


@pytest.fixture
def job(app):
    """A job on the queue `work`, capped at 4, in an app that also has the limit `api`. Nothing runs its handler."""
    app.queue("work", concurrency=4)
    app.limit("api", concurrency=2, rate="120/minute")
    return app.job("job", queue="work")(lambda item, ctx: None)


@pytest.fixture
def worker(app, job):
    worker = HandWorker(app)
    with closing(worker.db):
        yield worker


@pytest.fixture
def collector(app):
    with closing(ClusterCollector(app.backend.db)) as collector:
        yield collector
