from contextlib import closing

import pytest

from tests.dying.checks import APP
from tests.support.fleet import Fleet
from tests.support.postgres import throwaway_server


@pytest.fixture
def fleet(fleet):
    fleet.environment["FANOUT_APP"] = APP
    return fleet


@pytest.fixture
def own_server():
    with throwaway_server() as server:
        yield server


@pytest.fixture
def own_fleet(own_server, tmp_path):
    """A fleet on a server that the test may stop. Its database has no schema yet."""
    with closing(Fleet(own_server.create_database(), tmp_path)) as fleet:
        fleet.environment["FANOUT_APP"] = APP
        yield fleet
        assert fleet.miscounted() == []
