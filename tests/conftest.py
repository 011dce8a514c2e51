import gc
import os
import signal
from contextlib import closing

import pytest
import structlog

from fanout_core import Fanout
from fanout_core.documents import ocr
from tests.support.fleet import Fleet
from tests.support.postgres import shared_server
from tests.support.programs import lacking
from tests.support.s3 import new_bucket, s3_server

# These take longest, and would leave the other test processes idle if they began last.
LONGEST = ("tests/chaos/", "tests/release/test_upgrade.py", "tests/workers/test_object_store.py")


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))
    gc.freeze()  # Or every full collection would search all the libraries that the tests import.


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FANOUT_") and not name.startswith("FANOUT_TEST_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_earlier_log_set_up():
    """`capture_logs` leaves structlog's defaults looking like a program's choice, so no line would reach `logging`."""
    structlog.reset_defaults()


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


@pytest.fixture(scope="session")
def s3():
    """The environment for a real S3 server. It takes seconds to start, so keep its tests few and in one file."""
    with s3_server() as environment:
        yield environment


@pytest.fixture
def bucket(s3, monkeypatch):
    """The URL of an empty bucket there, which this process and its children can reach."""
    return new_bucket(s3, monkeypatch)


@pytest.fixture
def with_ocr():
    if not ocr.is_installed():
        lacking("OCR is not installed. To get it, use a Python before 3.15, and the extra `ocr`")
