"""Every item is counted exactly once, and the last one closes the task."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dramatiq
import pytest

from fanout_core import Item
from fanout_core.model.states import Outcome
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def test_an_empty_task_completes(fleet):
    fleet.worker()
    for task in (fleet.client.submit("capped", []), fleet.client.submit("capped", params={"count": 0})):
        status = task.wait(60)
        assert (status.state, status.total, status.succeeded, status.failed) == ("completed", 0, 0, 0)
        assert status.result == {"state": "completed", "succeeded": 0}
    assert len(fleet.notes("list")) == 1


def test_a_permanent_failure_that_ends_last_closes_the_task(fleet):
    fleet.worker()
    task = fleet.client.submit("capped", [{"gate": "last", "permanent": "unreadable"}, *range(99)])
    wait_until(lambda: task.status().succeeded == 99)
    assert task.status().state == "processing"
    assert [(item.key, item.attempts) for item in task.items("processing")] == [("0", 1)]
    assert list(task.items("pending")) == []

    fleet.open("last")
    status = task.wait(60)
    assert (status.state, status.succeeded, status.failed) == ("completed", 99, 1)
    assert [(item.key, item.error, item.attempts) for item in task.items("failed")] == [("0", "unreadable", 1)]
    assert len(fleet.notes("start", key="0")) == 1


def test_an_item_that_always_fails_runs_four_times(fleet):
    fleet.workers(3)
    task = fleet.client.submit("capped", [{"fail_times": 99}, {"fail_times": 3}, 1])
    status = task.wait(60)
    assert (status.state, status.succeeded, status.failed) == ("completed", 2, 1)
    runs = fleet.notes("start", key="0")
    assert [run["attempt"] for run in runs] == [1, 2, 3, 4]
    assert [(item.state, item.error, item.attempts) for item in task.items()] == [
        ("failed", "RuntimeError: attempt 4 went wrong", 4),
        ("succeeded", None, 4),
        ("succeeded", None, 1),
    ]


@pytest.mark.slow
def test_children_released_together_close_their_task_once(fleet):
    fleet.worker(processes=2, threads=25)
    for round_ in range(15):
        task = fleet.client.submit("uncapped", [{"gate": round_}] * 50)
        fleet.wait_for_notes("start", 50, task)
        fleet.open(round_)
        assert task.wait(60).succeeded == 50
        assert fleet.closes(task) == 1
        assert len(fleet.notes("finish", task)) == 1


def test_settles_from_many_connections_close_a_task_once(app, fleet):
    job = app.job("raced")(lambda item, ctx: None)
    hands = [HandWorker(app) for _ in range(10)]
    together = threading.Barrier(len(hands))

    def settle(hand, outcomes):
        together.wait()
        hand.settle_and_claim(outcomes)

    with ThreadPoolExecutor(len(hands)) as pool:
        for _ in range(30):
            task = job.submit(range(10))
            hands[0].dispatch()
            list(pool.map(settle, hands, [hand.settle_and_claim(free_threads=1) for hand in hands]))
            assert (task.status().state, task.status().succeeded, fleet.closes(task)) == ("completed", 10, 1)


def test_messages_delivered_twice_run_each_item_once(fleet):
    fleet.worker(CAP=4)
    task = fleet.client.submit("capped", params={"count": 20, "data": {"gate": "go"}})
    fleet.wait_for_notes("start", 4)
    # Through the broker: a copy of each child's message and of the manager's, under new ids.
    for role, position in [("manager", -1), *(("child", position) for position in range(20))]:
        fleet.client.broker.enqueue(dramatiq.Message("capped", f"capped.{role}", (int(task.id), position), {}, {}))
    # In the table: the manager runs again from the first position.
    fleet.query("UPDATE fanout.task SET next_position = 0")
    assert fleet.query("SELECT fanout.enqueue_control(t, -1) FROM fanout.task t") == [(True,)]
    wait_until(lambda: not fleet.query("SELECT 1 FROM fanout.queue WHERE position = -1"))
    fleet.open("go")
    assert task.wait(60).succeeded == 20
    # And once more after the end, under the very ids that they had.
    fleet.query(
        """INSERT INTO fanout.queue (message_id, queue_name, actor_name, task_id, position)
           SELECT fanout.message_id(%(id)s, n), 'capped', CASE n WHEN -1 THEN 'capped.manager' ELSE 'capped.child' END,
               %(id)s, n FROM generate_series(-1, 19) n""",
        {"id": task.id},
    )
    fleet.client.broker.join("capped", timeout=60_000)

    assert Counter(run["key"] for run in fleet.notes("start")) == {f"item-{n}": 1 for n in range(20)}
    assert (task.status().total, task.status().succeeded, fleet.closes(task)) == (20, 20, 1)
    assert len(fleet.notes("list")) == len(fleet.notes("finish")) == 1


def test_an_outcome_needs_the_token_that_stands(app):
    task = app.job("fenced")(lambda item, ctx: None).submit([1, 2])
    first, second = HandWorker(app), HandWorker(app)
    first.dispatch()
    [stale] = first.settle_and_claim(free_threads=1)
    first.settle_and_claim([stale._replace(outcome=Outcome.RELEASED)])
    [fresh] = second.settle_and_claim(free_threads=1)
    assert fresh.message_id == stale.message_id

    first.settle_and_claim([stale._replace(payload='"late"')])
    first.settle_and_claim([stale._replace(outcome=Outcome.FAILED, payload="late")])
    assert task.status().settled == 0
    second.settle_and_claim([stale._replace(payload='"late"'), fresh._replace(payload='"fresh"')])
    second.settle_and_claim([fresh._replace(payload='"again"')])
    assert [item.result for item in task.items("succeeded")] == ["fresh"]
    assert task.status().settled == 1


def test_two_tasks_may_use_the_same_keys(fleet):
    fleet.worker()
    tasks = [fleet.client.submit("capped", [Item(key, name) for key in "abc"]) for name in ("one", "two")]
    for task, name in zip(tasks, ("one", "two"), strict=True):
        assert task.wait(60).succeeded == 3
        assert {item.key: item.result for item in task.items()} == {key: {"echo": name} for key in "abc"}


@pytest.mark.parametrize("at", [0, 6000])
def test_a_manager_that_always_raises_fails_the_task(fleet, url, at):
    fleet.worker()
    task = fleet.client.submit("capped", params={"count": 7000, "at": at, "error": "the library is closed"})
    status = task.wait(60)
    assert (status.state, status.total, status.error) == ("failed", 0, "RuntimeError: the library is closed")
    assert len(fleet.notes("list")) == 3
    assert fleet.notes("start") == []
    assert status.result == {"state": "failed", "succeeded": 0}
    assert query(url, "SELECT count(*) FROM fanout.item") == [(0,)]
