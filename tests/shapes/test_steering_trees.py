"""Pauses, cancels, retries and budgets reach a whole tree of tasks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import psycopg2
import pytest

from fanout_core import Conflict, NotFound, PauseTask, PermanentError
from fanout_core.api import operating
from fanout_core.upkeep import sweep
from tests.shapes.trees import states, three_levels, tree
from tests.support.results import results
from tests.support.waiting import wait_until

BLOCKED = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


def test_pause_resume_cancel_retry_and_delete_reach_every_level(app, start, fleet, gate):
    app.queue("pages", concurrency=1)
    calls, turn = [], threading.Semaphore(0)

    def leaf(item, ctx):
        calls.append(item.data)
        while not (gate.is_set() or turn.acquire(timeout=0.01)):
            pass
        return 1

    book = three_levels(app, leaf)
    start()
    task = book.submit([1, 2])
    wait_until(lambda: len(tree(app, task)) == 7 and calls)
    assert task.waiting().reason == "subtasks"
    assert "at its cap of 1" in wait_until(lambda: (why := task.waiting().message).count("waiting for") == 2 and why)
    task.pause()
    assert states(app, task) == {"paused"}
    turn.release()
    task.wait(60, stop_on_pause=True)
    assert len(calls) == 1

    task.resume()
    wait_until(lambda: len(calls) == 2)
    task.cancel()
    assert task.status().state == "cancelling"
    turn.release()
    assert task.wait(60).cancelled == 2
    assert (states(app, task), len(calls)) == ({"cancelled"}, 2)

    gate.set()
    task.retry_failed()
    task.wait(60)
    assert (results(task), len(calls), len(tree(app, task))) == ([6, 6], 12, 7)

    subtask = tree(app, task)[-1]
    with pytest.raises(Conflict, match="delete its root"):
        subtask.delete()
    task.delete()
    with pytest.raises(NotFound):
        subtask.status()
    for table in ("task", "item", "step", "event", "parked", "queue", "discarded"):
        assert fleet.query(f"SELECT count(*) FROM fanout.{table}") == [(0,)], table


def test_a_retry_runs_only_the_failed_parts_and_retention_takes_the_tree(app, start, fleet):
    calls, mended = [], []

    def leaf(item, ctx):
        calls.append(item.data)
        if item.data == [2, 0] and not mended:
            raise PermanentError("no")
        return 1

    book = three_levels(app, leaf)
    start()
    task = book.submit([1, 2])
    assert task.wait(60).failed == 1
    mended.append(True)
    task.retry_failed()
    task.wait(60)
    assert (results(task), calls[12:]) == ([6, 6], [[2, 0]] * 2)
    fleet.query("UPDATE fanout.task SET closed_at = closed_at - interval '9 days' WHERE parent_id IS NOT NULL")
    assert sweep(app.backend.db, keep_days=5).deleted_tasks == 0
    assert sweep(app.backend.db, keep_days=0).deleted_tasks == 1
    assert fleet.query("SELECT (SELECT count(*) FROM fanout.task), count(*) FROM fanout.item") == [(0, 0)]


@pytest.mark.parametrize("mended", [{"parts": [1, 2]}, {"params": {"by": 2}}, {}])
def test_a_retry_makes_a_new_subtask_only_for_other_work(app, start, mended):
    code, calls = {"parts": [1, 3], "params": {"by": 1}, "broken": True}, []
    part = app.job("part")(lambda item, ctx: calls.append(item.data) or item.data * ctx.params["by"])

    @app.job("whole")
    def whole(item, ctx):
        gathered = results(ctx.map("parts", part, iter(code["parts"]), params=code["params"]))
        if code["broken"]:
            raise PermanentError("no")
        return gathered

    start()
    task = whole.submit([1])
    assert task.wait(60).failed == 1
    code.update(mended, broken=False)
    task.retry_failed()
    task.wait(60)
    assert results(task) == [[each * code["params"]["by"] for each in code["parts"]]]
    assert len(calls) == (4 if mended else 2)


@pytest.mark.slow
def test_a_budget_and_a_parts_pause_stop_the_root(app, start):
    revoked = []

    def leaf(item, ctx):
        if revoked:
            raise PauseTask("the key was revoked")
        ctx.spend(usd=Decimal("0.1"))
        return 1

    book = three_levels(app, leaf)
    start()
    task = book.submit(range(20), budget={"usd": 3.3})
    status = task.wait(60, stop_on_pause=True)
    assert (status.paused_by, status.spent, status.succeeded) == ("budget", {"usd": 3}, 5)
    revoked.append(True)
    task.resume(budget={})
    wait_until(lambda: task.status().error == "the key was revoked")
    task.wait(60, stop_on_pause=True)
    revoked.clear()
    task.resume()
    status = task.wait(60)
    assert (status.succeeded, status.spent) == (20, {"usd": 12})


@pytest.mark.slow
def test_a_subtask_whose_parent_has_failed_is_cancelled(app, start, gate):
    part = app.job("part")(lambda item, ctx: gate.wait())

    @app.job("whole")
    def whole(item, ctx):
        try:
            ctx.map("parts", part, range(50))
        finally:
            raise PermanentError("no")

    start()
    task = whole.submit([1])
    assert task.wait(60).failed == 1
    [subtask] = app.tasks(parent=task.id)
    wait_until(lambda: subtask.status().state in ("cancelling", "cancelled"))
    gate.set()
    assert subtask.wait(60).cancelled >= 40


def test_a_retry_reaches_a_subtask_that_was_still_cancelling(app, start, gate):
    app.queue("parts", concurrency=1)
    part = app.job("part", "parts")(lambda item, ctx: gate.wait())

    @app.job("whole")
    async def whole(item, ctx):
        tasks = await asyncio.gather(ctx.amap("a", "idle", [1]), ctx.amap("b", part, range(3)))
        return [task.status().succeeded for task in tasks]

    app.job("idle", "idle")(lambda item, ctx: None)
    operating.set_queue(app, "idle", 0)
    start()
    task = whole.submit([1])
    wait_until(lambda: any(list(sub.items("processing")) for sub in app.tasks(job="part", parent=task.id)))
    wait_until(lambda: not list(task.items("processing")))
    # It waits for whichever subtask was made first.
    app.backend.db.rows("UPDATE fanout.parked SET subtask_id = (SELECT id FROM fanout.task WHERE job = 'idle')")
    task.cancel()
    assert task.wait(60).cancelled == 1
    task.retry_failed()
    operating.set_queue(app, "idle", 1)
    gate.set()
    task.wait(60)
    assert results(task) == [[1, 3]]


def test_halting_a_tree_is_left_to_one_task_and_a_resume_that_meets_it_misses_no_level(app, start, fleet, url):
    app.queue("pages")
    book = three_levels(app, lambda item, ctx: 1)
    operating.set_queue(app, "pages", 0)
    start()
    task = book.submit([1, 2])
    wait_until(lambda: len(fleet.query("SELECT 1 FROM fanout.parked")) == 6)
    with closing(psycopg2.connect(url)) as other, other.cursor() as cursor, ThreadPoolExecutor() as threads:
        # Each claim reads the descendants of every task that is clearing.
        cursor.execute("SELECT fanout.pause_task(%(id)s, NULL), fanout.clear_task(%(id)s)", {"id": task.id})
        cursor.execute("SELECT id::text FROM fanout.task WHERE clearing")
        assert cursor.fetchall() == [(task.id,)]
        other.rollback()

        # A chapter has paused itself, and is pausing its pages as the root is resumed.
        chapter = next(iter(app.tasks(parent=task.id)))
        fleet.query("SELECT fanout.pause_task(%s, NULL); UPDATE fanout.task SET clearing = false", [chapter.id])
        cursor.execute("UPDATE fanout.task SET clearing = true WHERE id = %s", [chapter.id])
        cursor.execute("SELECT fanout.clear_task(%s)", [chapter.id])
        resumed = threads.submit(task.resume)
        wait_until(lambda: fleet.query(BLOCKED))
        other.commit()
        resumed.result()
    assert states(app, chapter) == {"processing"}
