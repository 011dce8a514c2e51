import os
from contextlib import closing

import pytest

from fanout_core import Fanout
from tests.support.fleet import Fleet
from tests.support.postgres import shared_server


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FANOUT_") and not name.startswith("FANOUT_TEST_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def server():
    with shared_server() as running:
        yield running


@pytest.fixture(scope="session")
def template(server):
    url = server.create_database()
    with closing(Fanout(url)) as app:
        app.migrate()
    yield url
    server.drop_database(url)


@pytest.fixture
def empty_url(server):
    """A database with no schema."""
    url = server.create_database()
    yield url
    server.drop_database(url)


@pytest.fixture
def url(server, template):
    """A migrated database of the test's own."""
    url = server.create_database(template)
    yield url
    server.drop_database(url)


@pytest.fixture
def app(url):
    """An app on that database, for jobs that the test declares and runs with `inline_worker`."""
    with closing(Fanout(url)) as app:
        yield app


@pytest.fixture
def fleet(url, tmp_path):
    """Real workers and commands on that database. Every test that uses it also checks counters against rows."""
    with closing(Fleet(url, tmp_path)) as fleet:
        yield fleet
        assert fleet.miscounted() == []
