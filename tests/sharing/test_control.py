"""Pausing, resuming, cancelling and reopening a task."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fanout_core import Conflict, PauseTask, PermanentError
from fanout_core.api import operating
from fanout_core.store.run import managing
from tests.sharing.watching import outcome, queue
from tests.support.waiting import wait_until


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_running_items_are_recorded_and_nothing_new_starts(app, start, gate, action):
    app.queue("default", concurrency=3)
    runs = []

    @app.job("slow")
    def slow(item, ctx):
        runs.append(ctx.task_id)
        gate.wait()

    start()
    task = slow.submit(range(20))
    wait_until(lambda: len(runs) == 3)
    getattr(task, action)()
    assert task.status().state == {"pause": "paused", "cancel": "cancelling"}[action]
    gate.set()
    # Anything that was left of the first task would go before this one.
    slow.submit(range(5), priority=-1).wait(30)
    wait_until(lambda: task.status().succeeded == 3)
    assert runs.count(task.id) == 3
    task.resume()
    assert outcome(task.wait(30)) == (("completed", 20, 0, 0) if action == "pause" else ("cancelled", 3, 0, 17))


@pytest.mark.slow
@pytest.mark.parametrize("action", ["pause", "cancel"])
@pytest.mark.parametrize("phase", ["listing", "dispatch"])
def test_a_stop_while_the_manager_runs(app, start, fleet, gate, monkeypatch, phase, action):
    app.queue("default", concurrency=None)
    total, runs, reached, dispatch = 6000, Counter(), threading.Event(), managing.dispatch

    def stall(at):
        if at == phase:
            reached.set()
            gate.wait()

    def dispatch_and_stall(*arguments):
        left = dispatch(*arguments)
        stall("dispatch")
        return left

    @app.job("wide")
    def wide(item, ctx):
        runs[item.key] += 1

    @wide.items
    def list_wide(params):
        yield from range(total - 1)
        stall("listing")  # One batch is stored by now.
        yield total

    monkeypatch.setattr(managing, "dispatch", dispatch_and_stall)
    start()
    task = wide.submit()
    assert reached.wait(30)
    getattr(task, action)()
    gate.set()
    wait_until(lambda: fleet.query("SELECT count(*) FROM fanout.queue") == [(0,)])
    stopped = task.status()
    assert stopped.state == {"pause": "paused", "cancel": "cancelled"}[action]
    assert stopped.succeeded == len(runs) <= (managing.DISPATCH_BATCH if phase == "dispatch" else 0)
    assert fleet.miscounted() == []

    task.resume() if action == "pause" else task.retry_failed()
    assert outcome(task.wait(60)) == ("completed", total, 0, 0)
    assert (len(runs), set(runs.values())) == (total, {1})


def test_a_pause_keeps_a_backoff_and_a_cancel_ends_it(app, start):
    @app.job("flaky", backoff=600)
    def flaky(item, ctx):
        raise ConnectionError

    start()
    task = flaky.submit(range(4))
    wait_until(lambda: [item.attempts for item in task.items()] == [1] * 4)
    task.pause()
    assert queue(app).delayed == 0
    task.resume()
    wait_until(lambda: queue(app).delayed == 4)
    task.cancel()
    assert outcome(task.wait(30)) == ("cancelled", 0, 0, 4)
    assert [item.attempts for item in task.items()] == [1] * 4


@pytest.mark.slow
def test_actions_at_random_while_items_settle(fleet):
    workers = fleet.workers(2)
    items = [{"fail_times": number % 3 // 2, "sleep": 0.002} for number in range(400)]
    tasks = [fleet.client.submit(job, items) for job in ("capped", "uncapped", "limited")]

    def meddle(seed):
        choices = random.Random(seed)
        for _ in range(150):
            action = choices.choice(["pause", "cancel", *["resume", "retry_failed"] * 3])
            with suppress(Conflict):
                getattr(choices.choice(tasks), action)()
            assert fleet.miscounted() == []

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(meddle, range(2)))
    for task in tasks:
        with suppress(Conflict):
            task.resume()
        task.wait(60)
        task.retry_failed()
        assert outcome(task.wait(60)) == ("completed", 400, 0, 0)
    assert fleet.query("SELECT count(*) FROM fanout.queue") == [(0,)]
    assert [line for worker in workers for line in worker.logs() if line["level"] == "error"] == []
    assert fleet.query("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]


def test_retry_failed_runs_only_the_failures_and_finishes_again(app, start, fleet):
    runs, paid, keys, closes, broken = [], [], {}, [], {3, 7, 11, 15, 19}

    @app.job("papers", retries=1, backoff=0)
    def papers(item, ctx):
        runs.append((item.data, ctx.attempt))
        assert keys.setdefault((ctx.task_id, item.key), ctx.idempotency_key) == ctx.idempotency_key
        ctx.step("pay", lambda: paid.append(item.data))
        if item.data in broken:
            raise ConnectionError

    @papers.on_finish
    def count(task):
        closes.append(task.status().succeeded)
        return closes[-1]

    start()
    task = papers.submit(range(20))
    assert outcome(task.wait(30)) == ("completed", 15, 5, 0)
    failures = sorted(broken)
    broken.clear()
    runs.clear()
    task.retry_failed()
    status = task.wait(30)
    assert (outcome(status), status.result, closes) == (("completed", 20, 0, 0), 20, [15, 20])
    assert sorted(runs) == [(number, 1) for number in failures]
    assert sorted(paid) == list(range(20))

    task.retry_failed()
    assert (task.wait(30), fleet.closes(task)) == (status, 2)
    papers.submit(range(20)).wait(30)
    assert len(set(keys.values())) == 40


def test_retry_failed_revives_a_task_whose_manager_failed(app, start):
    folder = []

    @app.job("papers")
    def papers(item, ctx):
        return item.data

    @papers.items
    def list_papers(params):
        if not folder:
            raise PermanentError("no such folder")
        return folder

    start()
    task = papers.submit()
    assert (task.wait(30).state, task.status().error) == ("failed", "no such folder")
    folder += ["a", "b"]
    task.retry_failed()
    assert (outcome(task.wait(30)), task.status().error) == (("completed", 2, 0, 0), None)


def test_an_open_task_cannot_be_reopened(app):
    task = app.job("idle")(lambda item, ctx: None).submit([0])
    with pytest.raises(Conflict, match="cannot retry task 1 while it is pending"):
        task.retry_failed()


def test_pause_task_puts_the_item_back_and_says_why(app, start):
    app.queue("default", concurrency=1)
    revoked, runs = [True], []

    @app.job("paid", retries=0)
    def paid(item, ctx):
        runs.append((item.data, ctx.attempt))
        if revoked:
            raise PauseTask("the key is revoked")

    start()
    task = paid.submit(range(5))
    wait_until(lambda: task.status().state == "paused")
    assert (task.status().error, task.status().settled) == ("the key is revoked", 0)
    revoked.clear()
    task.resume()
    assert (outcome(task.wait(30)), task.status().error) == (("completed", 5, 0, 0), None)
    assert sorted(runs) == [(number, 1) for number in (0, 0, 1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("max_failed", "failures", "ending"),
    [
        (2, 2, ("completed", 18, 2, 0)),
        (2, 9, ("failed", 0, 3, 17)),
        (0, 9, ("failed", 0, 1, 19)),
        ("10%", 2, ("completed", 18, 2, 0)),
        ("10%", 9, ("failed", 0, 3, 17)),
    ],
)
def test_past_max_failed_the_task_fails_and_the_rest_is_cancelled(app, start, max_failed, failures, ending):
    app.queue("default", concurrency=1)

    @app.job("fragile")
    def fragile(item, ctx):
        if item.data < failures:
            raise PermanentError("corrupt")

    start()
    status = fragile.submit(range(20), max_failed=max_failed).wait(30)
    assert outcome(status) == ending
    reason = f"{status.failed} of 20 items failed, which is more than max_failed={max_failed}"
    assert status.error == (reason if status.state == "failed" else None)


def test_a_handler_sees_a_cancel(app, start):
    seen = []

    @app.job("long")
    def long(item, ctx):
        seen.append(ctx.cancelled)
        wait_until(lambda: ctx.cancelled)
        if item.data == "raise":
            raise RuntimeError("stopped early")
        return "partial"

    start()
    task = long.submit(["raise", "return"])
    wait_until(lambda: seen == [False, False])
    task.cancel()
    task.wait(30)
    assert [(item.state, item.result) for item in task.items()] == [("cancelled", None), ("succeeded", "partial")]


def test_a_held_task_can_be_cancelled(app, start):
    idle = app.job("idle")(lambda item, ctx: None)
    operating.set_queue(app, "default", 0)
    start()
    task = idle.submit(range(12_000))
    wait_until(lambda: queue(app).ready == 12_000)
    task.cancel()
    assert outcome(task.wait(30)) == ("cancelled", 0, 0, 12_000)
