"""A queue's cap holds across processes, and waiting for it costs nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from fanout_core import Fanout
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def test_an_uncommitted_claim_holds_its_place(app, url):
    app.queue("single", concurrency=1)
    app.job("work", queue="single")(lambda item, ctx: None).submit(range(5))
    first, second = HandWorker(app), HandWorker(app)
    first.dispatch()
    with closing(psycopg2.connect(url)) as open_transaction, ThreadPoolExecutor(1) as pool:
        cursor = open_transaction.cursor()
        cursor.execute(
            """SELECT cardinality(ids)
               FROM fanout.claim(%s, %s, %s, 'single', '{}', '{work.child}', 8, 0, 0, NULL, false, '{}')""",
            first.owner,
        )
        assert cursor.fetchone() == (1,)
        rival = pool.submit(second.settle_and_claim, free_threads=8)
        blocked = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
        wait_until(lambda: rival.done() or query(url, blocked))
        open_transaction.commit()
        assert rival.result() == []
    assert query(url, "SELECT count(*) FROM fanout.queue WHERE state = 'consumed'") == [(1,)]


def test_a_settle_commits_before_its_claim_waits_for_the_queue(app, url):
    app.queue("single", concurrency=1)
    task = app.job("work", queue="single")(lambda item, ctx: None).submit(range(5))
    worker = HandWorker(app)
    worker.dispatch()
    first = worker.settle_and_claim(free_threads=1)
    with ThreadPoolExecutor(1) as pool, closing(psycopg2.connect(url)) as holder:
        holder.cursor().execute("SELECT fanout.lock_queue('single')")
        second = pool.submit(worker.settle_and_claim, first, free_threads=1)
        blocked = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
        wait_until(lambda: query(url, blocked))
        assert task.status().succeeded == 1
        holder.commit()
        assert len(second.result()) == 1


def test_a_place_is_handed_over_in_one_commit(app, url):
    app.queue("single", concurrency=1)
    app.job("work", queue="single")(lambda item, ctx: None).submit(range(5))
    worker = HandWorker(app)
    worker.dispatch()
    worker.settle_and_claim(worker.settle_and_claim(free_threads=1), free_threads=1)
    [settled] = query(url, "SELECT xmin::text FROM fanout.item WHERE state = 'succeeded'")
    assert query(url, "SELECT xmin::text FROM fanout.queue WHERE state = 'consumed'") == [settled]


def test_the_lowest_declared_cap_holds_for_all_workers(fleet):
    for worker in [fleet.worker(CAP=cap, threads=2, ready=False) for cap in (20, 3, 10)]:
        worker.wait_for_log("worker_ready")
    task = fleet.client.submit("capped", [{"gate": "full"}] * 3 + [{"sleep": 0.005}] * 200)
    fleet.wait_for_notes("start", 3)
    fleet.open("full")
    assert task.wait(120).succeeded == 203
    assert fleet.peak() == 3


@pytest.mark.slow
def test_waiting_at_a_cap_of_one_spends_no_retry(fleet):
    fleet.worker(processes=2, CAP=1)
    task = fleet.client.submit("capped", range(1000))
    assert task.wait(120).succeeded == 1000
    assert [run["attempt"] for run in fleet.notes("start")] == [1] * 1000
    assert {item.attempts for item in task.items()} == {1}
    assert fleet.peak() == 1


def test_a_manager_and_on_finish_run_outside_the_cap(fleet):
    fleet.worker(CAP=1)
    fleet.client.submit("capped", [{"gate": "never"}] * 3)
    fleet.wait_for_notes("start")
    assert fleet.client.submit("capped", params={"count": 0}).wait(60).result == {"state": "completed", "succeeded": 0}


@pytest.mark.slow
def test_connections_and_locks_stay_flat_under_a_backlog(app, url):
    with closing(Fanout(f"{url}{'&' if '?' in url else '?'}application_name=measured")) as measured:
        for number in range(4):
            measured.queue(f"queue_{number}", concurrency=None if number % 2 else 500)
            measured.job(f"job_{number}", queue=f"queue_{number}")(lambda item, ctx: item.data)
        with inline_worker(measured):
            wait_until(lambda: query(url, "SELECT 1 FROM fanout.process"))
            tasks = [app.submit(f"job_{number}", range(12_500)) for number in range(4)]
            samples = []
            while not all(task.status().done for task in tasks):
                samples += app.backend.db.rows(
                    """SELECT count(*), max(relations), sum(others), sum(advisory) FROM (
                           SELECT count(DISTINCT relation) AS relations,
                               count(*) FILTER (WHERE locktype <> 'relation') AS others,
                               count(*) FILTER (WHERE locktype = 'advisory') AS advisory
                           FROM pg_stat_activity LEFT JOIN pg_locks USING (pid)
                           WHERE application_name = 'measured' AND datname = current_database()
                           GROUP BY pid) each"""
                )
    assert [task.status().succeeded for task in tasks] == [12_500] * 4
    connections, relations, others, advisory = map(max, zip(*samples, strict=True))
    # Five for the process, and up to three for the lease that a supervisor would otherwise hold.
    assert connections <= 8
    # A statement locks the tables and indexes that it uses. Postgres by default has room for 64 for each connection.
    assert relations <= 64
    # A transaction holds its own two ids, and waits for at most one row and the transaction that has it.
    assert others <= 4 * connections
    assert advisory <= 2


@pytest.mark.slow
def test_slow_items_after_quick_ones_are_not_hoarded(fleet):
    fleet.worker(threads=2)
    task = fleet.client.submit("uncapped", [*range(50), *[{"gate": "never"}] * 40])
    wait_until(lambda: task.status().succeeded == 50)
    fleet.worker(threads=38)
    assert len(fleet.wait_for_notes("start", 90)) == 90


@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("pause", "paused")])
def test_an_item_that_waits_to_run_alone_never_starts_after_a_cancel_or_a_pause(app, url, action, state):
    job = app.job("work")(lambda item, ctx: None)
    hand = HandWorker(app)
    job.submit([0])
    hand.dispatch()
    neighbours = hand.settle_and_claim(free_threads=1)
    task = job.submit([0])
    hand.dispatch()
    query(url, "UPDATE fanout.queue SET crowd = 1 WHERE owner IS NULL")
    assert hand.settle_and_claim(free_threads=1) == []
    assert query(url, "SELECT count(*) FROM fanout.queue WHERE reserved") == [(1,)]

    getattr(task, action)()
    assert task.status().state == state
    assert hand.settle_and_claim(neighbours, free_threads=1) == []
