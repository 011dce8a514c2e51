"""The fault injectors really inject their faults; otherwise the tests that use them would pass for nothing."""

import select
from contextlib import closing

import psycopg2
import psycopg2.extras
import pytest

from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import accepts_connections, query, throwaway_server
from tests.support.programs import require_program
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def own_server():
    with throwaway_server() as server:
        yield server


@pytest.fixture
def url(own_server):
    url = own_server.create_database()
    query(url, "CREATE TABLE notes (n int)")
    return url


@pytest.mark.slow
def test_a_database_is_cloned_and_dropped_while_in_use(own_server, url):
    query(url, "INSERT INTO notes VALUES (1)")
    clone = own_server.create_database(template=url)
    assert query(clone, "SELECT n FROM notes") == [(1,)]
    with closing(psycopg2.connect(clone)):
        own_server.drop_database(clone)
    assert not accepts_connections(clone)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "recoveries"), [("fast", 0), ("immediate", 1), ("crash", 1)])
def test_restarts_end_sessions_and_keep_data(own_server, url, fault, recoveries):
    query(url, "INSERT INTO notes VALUES (1)")
    before = own_server.log_text().count("automatic recovery")
    with closing(psycopg2.connect(url)) as connection:
        own_server.crash() if fault == "crash" else own_server.restart(fault)
        with pytest.raises(psycopg2.Error):
            connection.cursor().execute("SELECT 1")
    assert query(url, "SELECT n FROM notes") == [(1,)]
    assert own_server.log_text().count("automatic recovery") - before == recoveries


def test_a_stalled_request_arrives_after_resume(url):
    with Proxy(url) as proxy, closing(psycopg2.connect(proxy.url, async_=True)) as connection:
        psycopg2.extras.wait_select(connection)
        proxy.stall()
        cursor = connection.cursor()
        cursor.execute("INSERT INTO notes VALUES (1)")
        assert select.select([connection], [], [], 0.2)[0] == []
        assert query(url, "SELECT n FROM notes") == []
        proxy.resume()
        psycopg2.extras.wait_select(connection)
        assert query(url, "SELECT n FROM notes") == [(1,)]


def test_refuse_spares_open_connections_and_drop_ends_them(url):
    with Proxy(url) as proxy, closing(psycopg2.connect(proxy.url)) as connection:
        backend = connection.get_backend_pid()
        proxy.refuse()
        assert not accepts_connections(proxy.url)
        connection.cursor().execute("SELECT 1")
        proxy.drop()
        wait_until(lambda: not query(url, "SELECT FROM pg_stat_activity WHERE pid = %s", [backend]))
        with pytest.raises(psycopg2.OperationalError):
            connection.cursor().execute("SELECT 1")
        proxy.resume()
        assert accepts_connections(proxy.url)


def test_a_commit_whose_reply_is_lost_has_happened(url):
    with Proxy(url) as proxy, closing(psycopg2.connect(proxy.url)) as connection:
        lost = proxy.lose_reply_to(b"COMMIT")
        connection.cursor().execute("INSERT INTO notes VALUES (1)")
        assert not lost.is_set()
        with pytest.raises(psycopg2.OperationalError):
            connection.commit()
        assert lost.is_set()
        assert query(proxy.url, "SELECT n FROM notes -- the next COMMIT is answered") == [(1,)]


def test_pgbouncer_shares_one_backend_between_open_clients(url):
    with pgbouncer(url, default_pool_size=1) as pooled, closing(psycopg2.connect(pooled)) as first:
        cursor = first.cursor()
        cursor.execute("SELECT pg_backend_pid()")
        first.commit()
        assert query(pooled, "SELECT pg_backend_pid()") == cursor.fetchall()


def test_wait_until_returns_the_value_or_says_what_it_awaited():
    values = iter([None, 0, "found"])
    assert wait_until(lambda: next(values)) == "found"
    with pytest.raises(AssertionError, match="the impossible"):
        wait_until(lambda: False, timeout=0, message="the impossible")


@pytest.mark.parametrize(("needed", "stop"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_program_skips_its_test_except_in_ci(monkeypatch, needed, stop):
    monkeypatch.setenv("FANOUT_TEST_NEEDS_PROGRAMS", needed)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="run: make it") as stopped:
        require_program("no-such-program", "make it")
    assert stopped.type is stop
