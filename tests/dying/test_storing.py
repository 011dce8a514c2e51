"""An item is never blamed for the database, and outcomes that wait do not pile up."""

import asyncio
import threading

import pytest

from fanout_core.runtime.broker import active_claims, dispatcher
from fanout_core.store.connection import watchdog
from fanout_core.store.run import claims
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def count_failures(monkeypatch):
    failures, real = [], claims.settle_and_claim

    def counting(*arguments):
        try:
            return real(*arguments)
        except Exception as error:
            failures.append(error)
            raise

    monkeypatch.setattr(claims, "settle_and_claim", counting)
    return failures


def test_outcomes_wait_while_a_column_is_missing(app, url, monkeypatch):
    app.queue("default", concurrency=None)
    failures, renamed, ran = count_failures(monkeypatch), threading.Event(), []
    job = app.job("work", retries=0)(lambda item, ctx: (ran.append(item.key), renamed.wait(), item.data)[2])
    with inline_worker(app):
        task = job.submit(range(200))
        wait_until(lambda: len(ran) == 8)
        query(url, "ALTER TABLE fanout.item RENAME result_bytes TO gone")
        renamed.set()
        wait_until(lambda: len(failures) > 3)
        query(url, "ALTER TABLE fanout.item RENAME gone TO result_bytes")
        assert task.wait(60).succeeded == 200
    assert (len(ran), [item.result for item in task.items()]) == (200, list(range(200)))


@pytest.mark.slow
def test_claims_stop_while_large_results_wait_to_be_stored(app, monkeypatch):
    monkeypatch.setattr(active_claims, "_MOST_UNWRITTEN", 2_000_000)
    app.queue("default", concurrency=None)
    ran, ahead, real = [], [], claims.settle_and_claim
    job = app.job("work")(lambda item, ctx: ran.append(1) or ("x" * 500_000 if item.data >= 300 else ""))

    def watching(*arguments):
        held = list(app.broker.session.dispatcher.active_claims.held.values())
        ahead.append(sum(claim.size > 0 for claim in held))
        return real(*arguments)

    monkeypatch.setattr(claims, "settle_and_claim", watching)
    with inline_worker(app, threads=4):
        assert job.submit(range(400)).wait(90).succeeded == 400
    assert (len(ran), max(ahead) <= 4 + 4 + 1) == (400, True), max(ahead)


def test_a_large_statement_gets_the_time_that_a_slow_link_needs(app, monkeypatch):
    given, real = [], watchdog.deadline
    monkeypatch.setattr(watchdog, "deadline", lambda held, seconds: given.append(seconds) or real(held, seconds))
    job = app.job("work")(lambda item, ctx: "x" * 4_000_000)
    with inline_worker(app):
        assert job.submit(range(8)).wait(90).succeeded == 8
    # Each result goes alone, and may take as long as a tenth of 1 MB/s would.
    assert [round(seconds) for seconds in given if 40 < seconds < 600] == [50] * 8


def test_a_statement_locks_few_tasks_and_claims_wait_for_the_rest_to_be_settled(app, monkeypatch):
    monkeypatch.setattr(dispatcher, "_MOST_TASKS", 5)
    app.queue("default", concurrency=None, per_process=40)
    sent, real = [], claims.settle_and_claim

    @app.job("work")
    async def work(item, ctx):
        pass

    def watching(db, owner, settlements, *arguments):
        held = app.broker.session.dispatcher.active_claims.held
        wait_until(lambda: all(claim.ended_at for claim in held.values()))
        sent.append((len({each.task_id for each in settlements}), len(held)))
        return real(db, owner, settlements, *arguments)

    HandWorker(app)  # So that they are dispatched as they are submitted.
    tasks = [work.submit([0]) for _ in range(160)]
    monkeypatch.setattr(claims, "settle_and_claim", watching)
    with inline_worker(app):
        assert [status.succeeded for status in app.wait(tasks, 60)] == [1] * 160
    assert max(locked for locked, _ in sent) == 5
    assert max(held for _, held in sent) <= 2 * 40 + 5


def test_quick_outcomes_are_stored_while_another_queue_is_full(app):
    app.queue("default", concurrency=None)
    app.queue("full", concurrency=None, per_process=2)
    begun, release = [], threading.Event()
    quick = app.job("quick")(lambda item, ctx: None)

    @app.job("slow", queue="full")
    async def slow(item, ctx):
        begun.append(item.key)
        await asyncio.to_thread(release.wait)

    with inline_worker(app):
        try:
            slow.submit(range(5))
            wait_until(lambda: len(begun) == 2)
            assert [quick.submit(range(3)).wait(20).succeeded for _ in range(5)] == [3] * 5
        finally:
            release.set()
