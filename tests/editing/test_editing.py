"""add, redo, retry, rerun and delete from Python. The `start` fixture also checks counters against rows."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg2
import pytest

from fanout_core import Conflict, InvalidInput, Item, ListingFailed, NotFound, PermanentError
from fanout_core.store.task import editing
from fanout_core.upkeep import sweep
from tests.editing.support import counts, named
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def actions(url, task):
    sql = """SELECT data ->> 'type', data ->> 'message' FROM fanout.event
             WHERE task_id = %s AND kind = 'log' AND data ->> 'level' = 'info' ORDER BY number"""
    return query(url, sql, [task.id])


def test_add_and_redo_run_only_what_they_name(app, url, job, runs, start, gate):
    job.on_finish(lambda task: task.status().succeeded)
    start()
    task = job.submit(named(["a", "b", "bad"]))
    closed = task.wait(60)
    assert (task.add(named("ba")), task.add([]), task.redo([])) == (0, 0, 0)
    assert task.status() == closed

    assert task.add(named(["c", "a", "slow"])) == 2
    wait_until(lambda: task.status().succeeded == 3)
    with pytest.raises(Conflict, match="while it is processing; cancel it first"):
        task.delete()
    task.pause()
    assert task.add(["x", Item("7", "seven"), "y"]) == 3
    assert task.redo(["a", "slow", "a"]) == 1
    assert counts(task.status()) == ("paused", 8, 2, 1, 0)
    assert task.item("a").result is None
    gate.set()
    task.resume()
    assert task.wait(60).result == 7
    assert task.redo("bad") == 1
    assert counts(task.wait(60)) == ("completed", 8, 7, 1, 0)
    assert runs == {"a": 2, "b": 1, "bad": 2, "c": 1, "slow": 1, "8": 1, "7": 1, "10": 1}
    assert [record.key for record in task.items()] == ["a", "b", "bad", "c", "slow", "8", "7", "10"]
    assert task.item("a").result == ["a", 2, None]
    assert actions(url, task)[2:] == [
        ("add", "added 2 items, and skipped 1 item that the task already has"),
        ("pause", "the task was paused"),
        ("add", "added 3 items"),
        ("redo", "1 item will run again"),
        ("resume", "the task was resumed"),
        ("redo", "1 item will run again"),
    ]

    closed = task.status()
    for call, error, text in [
        (lambda: task.redo(["a", "nope", "nor"]), NotFound, "no item with the keys 'nope', 'nor'"),
        (lambda: task.redo([1]), InvalidInput, "keys: a key must be a string"),
        (lambda: task.redo(["a"], refresh=3), InvalidInput, "refresh must be a list"),
        (lambda: task.item("nope"), NotFound, "no item with the key 'nope'"),
        (lambda: task.add(named("dd")), InvalidInput, "'d' occurs twice"),
        (lambda: task.add(["fine", object()]), InvalidInput, "item 1: its data"),
        (task.add, InvalidInput, "no `items` function"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert task.status() == closed


def test_editing_a_stopped_task_revives_no_other_item(app, url, job, runs, start):
    cancelled = job.submit(named("abc"))
    cancelled.cancel()
    start(threads=1)
    cancelled.retry_failed(cancelled=False)
    assert counts(cancelled.status()) == ("cancelled", 3, 0, 0, 3)
    cancelled.add(named(["d", "bad"]))
    cancelled.wait(60)
    cancelled.redo(["b"])
    cancelled.wait(60)
    cancelled.retry_failed(cancelled=False)
    assert counts(cancelled.wait(60)) == ("cancelled", 5, 2, 1, 2)
    assert runs == {"b": 1, "d": 1, "bad": 2}
    cancelled.retry_failed()
    assert counts(cancelled.wait(60)) == ("completed", 5, 4, 1, 0)
    assert [kind for kind, _ in actions(url, cancelled)] == ["cancel", "add", "redo", "retry", "retry"]

    failed = job.submit(named(["bad1"]), max_failed=0)
    assert counts(failed.wait(60)) == ("failed", 1, 0, 1, 0)
    failed.add(named("efg"))
    assert counts(failed.wait(60)) == ("completed", 4, 3, 1, 0)
    failed.add(named(["bad2"]))
    assert counts(failed.wait(60)) == ("failed", 5, 3, 2, 0)
    assert runs["bad1"] == 1


def test_redo_refreshes_only_the_named_steps(app, start):
    calls = Counter()

    @app.job("cached")
    def cached(item, ctx):
        for name in ("parse", "ask"):
            ctx.step(name, lambda name=name: calls.update([name + item.key]), key=item.data, cache=60)
        if item.key == "b":
            raise PermanentError("after its steps")

    start()
    task = cached.submit(named("abc"))
    task.wait(60)
    for refresh in ((), ["ask"], ()):
        task.redo(["a", "b"], refresh=refresh)
        assert counts(task.wait(60)) == ("completed", 3, 2, 1, 0)
    assert calls == {"parsea": 1, "parseb": 1, "parsec": 1, "aska": 2, "askb": 2, "askc": 1}
    assert task.item("b").steps == {"ask": None, "parse": None}


def test_the_job_lists_again(app, url, job, runs, start, gate):
    folder = ["a", "b"]

    @job.items
    def listing(params):
        if "unreadable" in folder:
            raise PermanentError("the folder is gone")
        return named(folder)

    task = job.submit()
    with pytest.raises(Conflict, match="while its items are being listed"):
        task.add(named("z"))
    task.cancel()
    assert task.add() is None  # No worker.
    query(url, "DELETE FROM fanout.queue")
    report = sweep(app.backend.db)
    assert (report.restored_messages, report.closed) == (1, [])
    start()
    assert counts(task.wait(60)) == ("completed", 2, 2, 0, 0)

    folder[:] = ["c", "b", "a"]
    assert (task.add(), task.add()) == (1, 0)
    assert counts(task.wait(60)) == ("completed", 3, 3, 0, 0)

    folder.append("unreadable")
    task.add(named(["slow"]))
    with pytest.raises(ListingFailed, match="the folder is gone"):
        task.add()
    gate.set()
    status = task.wait(60)
    assert (counts(status), status.error) == (("failed", 4, 4, 0, 0), "the folder is gone")
    folder[-1] = "d"
    task.retry_failed()
    assert counts(task.wait(60)) == ("completed", 5, 5, 0, 0)
    assert runs == dict.fromkeys(["a", "b", "c", "slow", "d"], 1)


def test_rerun_and_delete(app, url, job, runs, start):
    first = job.submit(
        named(["a", "bad", "c", "d"]),
        params={"prompt": "one"},
        key="k",
        priority=3,
        max_failed="62.5%",
        group="acme",
        budget={"usd": "1.50"},
        sample=2,
    )
    start()
    wait_until(lambda: first.status().state == "paused")
    first.resume()
    first.wait(60)
    same, other = first.rerun(), first.rerun({"prompt": "two"}, key="k2", max_failed=None, sample=None, priority=0)
    assert first.rerun({"prompt": "two"}, key="k2") == other
    wait_until(lambda: counts(same.status()) == ("paused", 4, 2, 0, 0))
    assert counts(other.wait(60)) == ("completed", 4, 3, 1, 0)
    assert (same.item("a").result[2], other.item("a").result[2]) == ("one", "two")
    options = "SELECT key, priority, max_failed_percent::text, group_name, budget FROM fanout.task ORDER BY id"
    assert query(url, options)[1:] == [(None, 3, "62.5", "acme", {"usd": 1.5}), ("k2", 0, None, "acme", {"usd": 1.5})]
    with pytest.raises(InvalidInput, match="budget"):
        first.rerun(budget={"usd": -1})
    with pytest.raises(Conflict, match="other params"):
        first.rerun({"prompt": "three"}, key="k")

    first.delete()
    for call in (first.status, first.delete, first.rerun, first.failed_runs, lambda: first.add([1])):
        with pytest.raises(NotFound, match="no task"):
            call()
    for (table,) in query(url, "SELECT table_name FROM information_schema.columns WHERE column_name = 'task_id'"):
        assert query(url, f"SELECT 1 FROM fanout.{table} WHERE task_id = %s", [first.id]) == [], table
    assert len(other.item("bad").history) == 1
    assert job.submit([], key="k") != first


def test_many_items_take_a_pass_each_and_not_one_for_each_key(app, job, fleet):
    """Comparing each key with each would take many minutes here."""
    task = job.submit(Item(f"k{n}", n) for n in range(20_000))
    assert task.add(Item(f"k{n}", n) for n in range(10_000, 30_000)) == 10_000
    task.cancel()
    assert task.redo(f"k{n}" for n in range(0, 30_000, 2)) == 15_000
    assert counts(task.status()) == ("pending", 30_000, 0, 0, 15_000)
    copy = task.rerun()
    assert (counts(copy.status()), copy.item("k29999").position) == (("pending", 30_000, 0, 0, 0), 29_999)


@contextmanager
def held_back(url, task, *edits):
    """Start the edits, and stop each where it waits for a lock. The block gets the cursor that holds the task's row."""
    with ThreadPoolExecutor() as pool, closing(psycopg2.connect(url)) as holder:
        cursor = holder.cursor()
        cursor.execute("SELECT FROM fanout.task WHERE id = %s FOR NO KEY UPDATE", [task.id])
        futures = [pool.submit(edit) for edit in edits]
        waiting = (
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        wait_until(lambda: query(url, waiting) == [(len(edits),)])
        yield cursor, futures
        holder.commit()


def test_an_edit_that_has_written_its_rows_meets_the_last_child_or_a_cancel(app, url, job, fleet):
    worker = HandWorker(app)
    task = job.submit(named("ab"))
    first, last = worker.settle_and_claim(free_threads=2)
    worker.settle_and_claim([first])
    with held_back(url, task, lambda: task.add(named("bcd")), lambda: task.add(named("cde"))) as (cursor, adds):
        cursor.execute(
            "SELECT fanout.settle(%s::uuid[], %s, %s::bigint[], %s, '{succeeded}', '{1}', '{}')",
            [[each] for each in last[:4]],
        )
    assert sum(add.result() for add in adds) == 3
    assert (counts(task.status()), fleet.closes(task)) == (("processing", 5, 2, 0, 0), 1)

    worker.dispatch()
    [running] = worker.settle_and_claim(free_threads=1)
    for edit in (lambda: task.add(named("f")), lambda: task.redo(["a"])):
        with held_back(url, task, edit) as (cursor, [refused]):
            cursor.execute("SELECT fanout.control_task(%s, 'cancel')", [task.id])
        assert "while it is cancelling" in str(refused.exception())
        assert fleet.miscounted() == []
    worker.settle_and_claim([running])
    assert counts(task.status()) == ("cancelled", 5, 3, 0, 2)
    assert query(url, "SELECT 1 FROM fanout.incoming") == []


def test_a_replaced_listing_and_a_full_task_add_nothing(app, job, monkeypatch):
    job.items(list)
    task = job.submit(named("a"))
    task.add()
    assert editing.add(app.backend.db, int(task.id), 12345, []).refusal == "revoked"
    monkeypatch.setattr(editing, "MAX_ITEMS", 2)
    with pytest.raises(InvalidInput, match="at most"):
        task.add(named("abc"))
    assert [record.key for record in task.items()] == ["a"]


def test_edits_and_controls_race_with_live_children(app, url, job, runs, start):
    start()
    task = job.submit(named("a"))
    together, added = threading.Barrier(4, timeout=60), []

    def keep(action):
        for n in range(25):
            together.wait()
            with suppress(Conflict):
                action(n)

    def add(n):
        added.append(task.add(named(f"k{each}" for each in range(n * 2, n * 2 + 4))))

    steps = [task.pause, task.resume, task.cancel, task.retry_failed, task.resume]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(keep, [add, add, lambda n: task.redo(["a"]), lambda n: steps[n % 5]()]))
    task.wait(60)
    task.retry_failed()
    total = 1 + sum(added)
    assert counts(task.wait(60)) == ("completed", total, total, 0, 0)
    assert len({record.key for record in task.items()}) == total > 10
    assert {count for key, count in runs.items() if key != "a"} == {1}
    assert query(url, "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]


def test_a_program_with_no_worker_lists_again_in_its_next_run(job, fleet):
    folder = ["a"]
    job.items(lambda params: named(folder))
    task = job.run(progress=False)
    folder.append("b")
    assert (task.add(), task.redo(["a"])) == (None, 1)
    assert [record.result[1] for record in task.run(progress=False).items()] == [2, 1]
