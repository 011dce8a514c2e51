"""A database that restarts, is not there yet, goes silent, loses replies, or stands behind PgBouncer."""

import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import httpx
import pytest

from fanout_core import Fanout
from fanout_core.runtime.broker.lease import Lease
from fanout_core.store.connection import listener
from tests.dying.checks import (
    ENDLESS_LEASE,
    PATIENCE,
    SHORT_LEASE,
    assert_each_runs_once,
    backends_waiting_on,
    holding,
    reclaimed_workers,
    runs,
    setbacks,
)
from tests.support.addresses import reserved_port
from tests.support.pgbouncer import pgbouncer
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

LEASE = 3


def probe(port, path):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code


def end_backends(fleet):
    fleet.query(
        """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
           WHERE datname = current_database() AND application_name = 'fanout'"""
    )


def wait_for_a_lease_of_renewals(fleet):
    """By then each worker has been free to reclaim whatever it takes for dead."""
    [(since,)] = fleet.query("SELECT clock_timestamp()")
    renewed = "SELECT bool_and(expires_at > %s + 2.5 * lease) FROM fanout.worker"
    wait_until(lambda: fleet.query(renewed, [since])[0][0])


@pytest.mark.slow
def test_restarts_and_ended_backends_lose_nothing_and_repeat_nothing(own_server, own_fleet):
    fleet = own_fleet
    fleet.client.migrate()
    fleet.workers(2, threads=4, CAP=5)
    faults = [lambda: own_server.restart("fast"), lambda: own_server.restart("immediate"), own_server.crash]
    faults += [lambda: end_backends(fleet)] * 3
    # One item runs through them all. Each fault has a share of the others, which it meets in full flow.
    items = [{"gate": "last"}] + [{"gate": number, "sleep": 0.01} for number in range(len(faults)) for _ in range(60)]
    task = fleet.client.submit("capped", items)
    heard = threading.Event()

    with fleet.client.backend.listener.subscribed(listener.TASK, None, lambda said: said == "hello" and heard.set()):
        for number, fault in enumerate(faults):
            fleet.open(number)
            fleet.wait_for_notes("end", 60 * number + 10)
            fault()
        wait_until(lambda: fleet.query("SELECT pg_notify(%s, 'hello')", [listener.TASK]) and heard.is_set())
    # A listener's last statement is its LISTEN or its ping. The workers have one each, and so has the client.
    listening = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN %' OR query = 'SELECT 1'"
    wait_until(lambda: fleet.query(listening) == [(3,)])
    fleet.open("last")

    assert_each_runs_once(fleet, task, len(items))
    assert fleet.peak() == 5
    assert "deadlock" not in own_server.log_text()


@pytest.mark.slow
def test_an_outage_longer_than_a_lease_reclaims_nobody_and_fails_no_liveness_probe(own_server, own_fleet):
    fleet = own_fleet
    fleet.client.migrate()
    with reserved_port() as port, Proxy(fleet.url) as proxy:
        slow = fleet.worker(threads=1, ready=False, FANOUT_LEASE=LEASE, FANOUT_DATABASE_URL=proxy.url)
        fleet.worker("--host", "127.0.0.1", "--port", port, threads=1, FANOUT_LEASE=LEASE)
        slow.wait_for_log("worker_ready")
        task = fleet.client.submit("capped", [{"gate": "during"}, {"gate": "after"}, {"gate": "after"}])
        fleet.wait_for_notes("start", 2)

        proxy.refuse()
        own_server.stop()
        fleet.open("during")
        wait_until(lambda: probe(port, "/readyz") == 503)
        assert probe(port, "/healthz") == 200
        assert len(fleet.notes("start")) == 2
        own_server.start()
        wait_until(lambda: probe(port, "/readyz") == 200)
        time.sleep(LEASE / 4)  # One worker comes back later than the other's next look for lapsed leases.
        proxy.resume()

        wait_for_a_lease_of_renewals(fleet)
        fleet.open("after")
        assert_each_runs_once(fleet, task, 3)
        assert reclaimed_workers(fleet) == 0


@pytest.mark.slow
def test_a_look_for_lapsed_leases_that_an_outage_held_up_reclaims_nobody(fleet):
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(fleet.url))
        for url in (fleet.url, proxy.url):
            app = stack.enter_context(closing(Fanout(url)))
            info = app.broker.worker_info([], 1, 1)
            lease = Lease(app.backend.db, replace(info, lease=SHORT_LEASE))
            lease.start()
            stack.callback(lease.stop)
            wait_until(lambda lease=lease: lease.held)
        wait_for_a_lease_of_renewals(fleet)

        # The look reads the tasks too, so it can be held up while renewals still go through.
        with holding(fleet, "LOCK fanout.task"):
            wait_until(lambda: len(backends_waiting_on(fleet, "relation")) == 2)
            proxy.stall()
            with holding(fleet, "SELECT FROM fanout.worker FOR UPDATE"):
                lapsed = "SELECT bool_and(expires_at < clock_timestamp()) FROM fanout.worker"
                wait_until(lambda: fleet.query(lapsed)[0][0])
                # Or the renewals that wait here would be first through.
                fleet.query(
                    """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                       WHERE datname = current_database() AND wait_event IN ('transactionid', 'tuple')"""
                )
        time.sleep(0.3)  # The worker behind the proxy comes back a little later.
        proxy.resume()

        wait_for_a_lease_of_renewals(fleet)
        assert reclaimed_workers(fleet) == 0


@pytest.mark.slow
def test_workers_wait_for_the_database_and_its_schema_and_say_why(own_server, own_fleet):
    fleet = own_fleet
    own_server.stop()
    worker = fleet.worker(ready=False)

    def says(reason):
        return any(reason in line["reason"] for line in worker.logs("waiting_for_database"))

    wait_until(lambda: says("cannot reach the database"), message=fleet.output)
    own_server.start()
    wait_until(lambda: says("run `fanout migrate`"), message=fleet.output)
    fleet.client.migrate()

    worker.wait_for_log("worker_ready")
    assert_each_runs_once(fleet, fleet.client.submit("capped", [{}] * 3), 3)
    assert worker.logs("process_died") == []


def test_a_commit_whose_reply_is_lost_counts_once(fleet):
    with Proxy(fleet.url) as proxy:
        fleet.worker(FANOUT_DATABASE_URL=proxy.url, FANOUT_LEASE=ENDLESS_LEASE, CAP=1)

        # A settle. With a cap of 1, the same lost reply holds the claim of the next item, and so the only place.
        lost = proxy.lose_reply_to(b"the first result")
        task = fleet.client.submit("capped", ["the first result", {}, {}])
        assert_each_runs_once(fleet, task, 3)
        assert lost.is_set()

        lost = proxy.lose_reply_to(b"attempt 1 went wrong")
        task = fleet.client.submit("capped", [{"fail_times": 1}])
        assert task.wait(PATIENCE).succeeded == 1
        assert ([line["attempt"] for line in fleet.notes("start", task)], lost.is_set()) == ([1, 2], True)

        lost = proxy.lose_reply_to(b"fanout.save_step")
        assert_each_runs_once(fleet, fleet.client.submit("thorough", [{}]), 1)
        assert (len(fleet.notes("step")), lost.is_set()) == (1, True)


@pytest.mark.slow
def test_a_managers_write_whose_reply_is_lost_makes_no_second_child(fleet):
    with Proxy(fleet.url) as proxy:
        fleet.worker(FANOUT_DATABASE_URL=proxy.url)
        for marker, params in [
            (b"fanout.store_listed", {"count": 3}),
            (b"fanout.store_listed", {"count": 40, "data": "x" * 60_000}),  # The first of several batches.
            (b"fanout.dispatch", {"count": 1100}),
        ]:
            lost = proxy.lose_reply_to(marker)
            assert_each_runs_once(fleet, fleet.client.submit("uncapped", params=params), params["count"])
            assert lost.is_set()
        assert len(fleet.notes("list")) == 3


@pytest.mark.slow
def test_a_silent_connection_is_noticed_and_its_outcomes_are_kept(fleet):
    with Proxy(fleet.url) as proxy:
        worker = fleet.worker(threads=2, FANOUT_DATABASE_URL=proxy.url)
        task = fleet.client.submit("capped", [{"gate": "go"}] * 6)
        fleet.wait_for_notes("start", 2)

        proxy.stall()
        fleet.open("go")
        worker.wait_for_log("waiting_for_database")  # The supervisor's connection.
        worker.wait_for_log("database_unavailable")  # The process's.
        proxy.resume()  # This also delivers the requests that they gave up on.

        assert_each_runs_once(fleet, task, 6)
        assert setbacks(fleet, task) == []


@pytest.mark.slow
@pytest.mark.parametrize("listen_directly", [False, True], ids=["polling", "direct_listen"])
def test_everything_works_through_pgbouncer_in_transaction_mode(fleet, listen_directly):
    with pgbouncer(fleet.url, default_pool_size=3) as pooled, closing(Fanout(pooled)) as client:
        listen_url = fleet.url if listen_directly else None
        worker = fleet.worker(processes=2, CAP=3, FANOUT_DATABASE_URL=pooled, FANOUT_LISTEN_URL=listen_url)
        task = client.submit("thorough", params={"count": 8, "data": {"fail_times": 1, "sleep": 0.02}})

        assert task.wait(PATIENCE).result == {"state": "completed", "succeeded": 8}
        assert set(runs(fleet, task).values()) == {2}
        assert len(fleet.notes("step")) == 8
        assert fleet.peak() <= 3
        assert worker.terminate() == 0
        assert fleet.query("SELECT id FROM fanout.worker") == []
