"""A paced task's dispatch, one statement at a time, where it meets edits, pauses and other sessions."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import psycopg2
import pytest

from fanout_core.model.states import Outcome
from fanout_core.store.run import spending
from tests.counting.test_plans import rows_read
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until

BLOCKED = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
HOLD = "SELECT FROM fanout.task WHERE id = %s FOR NO KEY UPDATE NOWAIT"
CHILDREN = "SELECT position FROM fanout.queue WHERE task_id = %s AND position >= 0 ORDER BY position"
AMPLE = {"usd": 1_000_000}


@pytest.fixture
def job(app):
    app.queue("default", concurrency=500)
    return app.job("work")(lambda item, ctx: None)


@pytest.fixture
def hand(app, job):
    return HandWorker(app)


def pay(hand, runs, price):
    paid = [spending.Spending(run.task_id, run.position, run.token, {"usd": Decimal(price)}) for run in runs]
    spending.record(hand.db, paid)
    return runs


def run_rounds(hand, rounds, price):
    for _ in range(rounds):
        hand.settle_and_claim(pay(hand, hand.settle_and_claim(free_threads=500), price))


def subtask_of(url, parent):
    """One of five items, which waits for its manager."""
    [(subtask,)] = query(
        url,
        """UPDATE fanout.task SET maps = true WHERE id = %(parent)s;
           SELECT task_id FROM fanout.submit_task('work', 'default', NULL, 0, '{}', false, NULL, NULL, false, 5,
               '{0,1,2,3,4}', '{0,1,2,3,4}', jsonb_build_object('parent', %(parent)s, 'position', 0))""",
        {"parent": int(parent)},
    )
    return subtask


def test_a_new_budget_takes_a_trees_rows_in_the_order_that_settling_does(job, hand, url):
    root = job.submit([1], budget={"usd": 5})
    hand.dispatch()
    paused, running = subtask_of(url, root.id), subtask_of(url, root.id)
    hand.dispatch()
    hand.dispatch()
    query(url, "SELECT fanout.pause_for_budget(%s, 'spent')", [paused])
    with ThreadPoolExecutor() as threads, closing(psycopg2.connect(url)) as settling, settling.cursor() as cursor:
        cursor.execute(HOLD, [paused])
        resumed = threads.submit(root.resume, budget=AMPLE)
        wait_until(lambda: query(url, BLOCKED))
        cursor.execute(HOLD, [running])  # Waiting here would be a deadlock.
        settling.commit()
        resumed.result()
    assert query(url, "SELECT DISTINCT state FROM fanout.task") == [("processing",)]


def test_a_subtask_that_starts_as_the_budget_is_removed_is_dispatched_whole(job, hand, url):
    root = job.submit([1], budget={"usd": 5})
    hand.dispatch()
    subtask = subtask_of(url, root.id)
    [manager] = hand.settle_and_claim(free_threads=1, children=False)
    with ThreadPoolExecutor() as threads, closing(psycopg2.connect(url)) as settling, settling.cursor() as cursor:
        cursor.execute(
            "SELECT fanout.settle(ARRAY[%s::uuid], ARRAY[%s], ARRAY[%s], '{-1}', '{succeeded}', '{null}', '{null}')",
            [manager.message_id, manager.token, subtask],
        )
        resumed = threads.submit(root.resume, budget={})
        wait_until(lambda: resumed.done() or query(url, BLOCKED))
        settling.commit()
        resumed.result()
    hand.dispatch()
    hand.dispatch()
    assert len(query(url, CHILDREN, [subtask])) == 5


def test_a_subtask_that_is_made_as_the_budget_is_removed_is_dispatched_whole(job, hand, url):
    root = job.submit([1], budget={"usd": 5})
    hand.dispatch()
    first, second = subtask_of(url, root.id), subtask_of(url, root.id)
    hand.dispatch()
    hand.dispatch()
    with ThreadPoolExecutor() as threads, closing(psycopg2.connect(url)) as settling, settling.cursor() as cursor:
        cursor.execute(HOLD, [first])
        resumed = threads.submit(root.resume, budget={})
        wait_until(lambda: query(url, BLOCKED))
        late = subtask_of(url, second)
        hand.dispatch()
        assert len(query(url, CHILDREN, [late])) == 1
        settling.commit()
        resumed.result()
    for _ in range(4):
        hand.dispatch()
    assert len(query(url, CHILDREN, [late])) == 5


def test_a_new_budget_by_key_lifts_a_subtasks_pause_that_its_root_has_yet_to_hear_of(job, hand, url):
    root = job.submit([1], key="book", budget={"usd": 5})
    hand.dispatch()
    subtask = subtask_of(url, root.id)
    hand.dispatch()
    query(url, "SELECT fanout.pause_for_budget(%s, 'spent')", [subtask])
    assert job.submit([1], key="book", budget=AMPLE) == root
    hand.control.append("work.wake")
    for _ in range(3):
        hand.dispatch()
    assert query(url, "SELECT count(*) FROM fanout.queue WHERE position < 0") == [(0,)]
    assert query(url, "SELECT DISTINCT state FROM fanout.task") == [("processing",)]


def test_a_budget_holds_for_what_a_pause_has_yet_to_take_off_the_queue(job, hand, url):
    task = job.submit(range(6000))
    for _ in range(6):
        hand.dispatch()
    query(url, "SELECT fanout.pause_task(%s, 'the key was revoked')", [task.id])
    assert len(query(url, CHILDREN, [task.id])) == 1000
    task.resume(budget={"usd": 5})
    claimed = hand.settle_and_claim(free_threads=500)
    assert [run.position for run in claimed] == [-1]
    assert len(hand.settle_and_claim(claimed, free_threads=500)) == 1


def test_items_that_have_begun_shield_no_others_from_being_taken_back(job, hand, url):
    task = job.submit(range(400), budget={"usd": 100})
    hand.dispatch()
    run_rounds(hand, 3, "0.01")
    dear, *others = sorted(hand.settle_and_claim(free_threads=500), key=lambda run: run.position)
    not_begun = [run._replace(outcome=Outcome.RELEASED) for run in others[:-3]]
    begun = [run._replace(outcome=Outcome.RETRY, payload="try again") for run in others[-3:]]
    assert len(not_begun) == 4
    hand.settle_and_claim(pay(hand, [dear], 24) + not_begun + begun)  # What is left pays for three such items.
    assert query(url, CHILDREN, [task.id]) == [(run.position,) for run in begun]


def test_items_that_have_begun_count_first_while_the_job_lists_again(job, hand, url):
    task = job.submit(range(400), budget={"usd": 100})
    hand.dispatch()
    run_rounds(hand, 3, "0.01")
    dear, *others = hand.settle_and_claim(free_threads=500)
    hand.settle_and_claim([run._replace(outcome=Outcome.PARKED, payload=None, delay=3600) for run in others])
    query(url, "SELECT fanout.request_listing(%s, 'keep')", [task.id])
    task.pause()
    task.resume()
    hand.settle_and_claim(pay(hand, [dear], 24))  # What is left does not even pay for the seven that sleep.
    query(url, "UPDATE fanout.task SET relisting = false")  # As a listing that finds nothing new leaves it.
    hand.control.append("work.relister")
    hand.dispatch()
    assert query(url, CHILDREN, [task.id]) == sorted((run.position,) for run in others)


def test_neither_a_settle_nor_an_added_item_reads_what_a_budget_holds_back(job, hand):
    task = job.submit(range(20_000), budget=AMPLE)
    hand.dispatch()
    run_rounds(hand, 5, 1)

    def settling(run):
        return lambda session: session.rows(
            """SELECT fanout.settle(ARRAY[%(message_id)s::uuid], ARRAY[%(token)s], ARRAY[%(task_id)s],
                   ARRAY[%(position)s], '{succeeded}', '{0}', '{null}')""",
            run._asdict() | {"outcome": None},
        )

    assert rows_read(hand.db, settling(*hand.settle_and_claim(free_threads=1))) < 500
    task.add(["one more"])
    assert rows_read(hand.db, settling(*hand.settle_and_claim(free_threads=1, children=False))) < 500
    assert task.status().succeeded == 32
