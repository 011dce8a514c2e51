"""Failed runs and their tracebacks."""

import asyncio
import os
import socket

from fanout_core import Item, PermanentError, RetryLater
from fanout_core.model.states import Outcome
from fanout_core.store.operation import workers
from fanout_core.upkeep import sweep
from tests.support.by_hand import HandWorker
from tests.support.postgres import query


def ping(depth):
    return pong(depth - 1) if depth else 1 / 0


def pong(depth):
    return ping(depth)


def test_each_failed_run_keeps_a_bounded_traceback_without_variables(app, url, start):
    later = [RetryLater(0)]

    @app.job("flaky", retries=24, backoff=0)
    def flaky(item, ctx):
        secret = item.data[::-1]  # noqa: F841
        ctx.step("parse", lambda: {"pages": 3})
        if item.key == "always":
            raise RuntimeError(f"run {ctx.attempt} \0\ud800" + "文" * 3000)
        if later and item.key == "once":
            raise later.pop()
        try:
            return ctx.attempt > 1 or ping(200)
        except ZeroDivisionError as error:
            raise ConnectionError("wrapped") from error

    @app.job("slow", timeout=0.05, retries=0)
    async def slow(item, ctx):
        await asyncio.sleep(60)

    @slow.items
    def broken_listing(params):
        raise PermanentError("no folder")

    @slow.on_finish
    def broken_finish(task):
        raise RuntimeError("no table")

    start()
    tasks = flaky.submit([Item("once", "2retnuh"), Item("always", "")]), slow.submit([0]), slow.submit()
    app.wait(tasks, 60)

    once = tasks[0].item("once")
    [run] = once.history
    assert (once.state, once.steps, run.of, run.attempt) == ("succeeded", {}, "item", 1)
    assert (run.error, run.worker) == ("ConnectionError: wrapped", f"{socket.gethostname()}:{os.getpid()}")
    assert tasks[0].status().created_at < run.at < tasks[0].status().closed_at
    assert len(run.traceback.encode()) <= 8000 and run.traceback.endswith("ConnectionError: wrapped\n")
    assert all(part in run.traceback for part in ("in flaky", "[... cut ...]", "ZeroDivisionError"))
    assert "hunter2" not in run.traceback and "fanout_core" not in run.traceback

    always = tasks[0].item("always")
    assert [run.attempt for run in always.history] == list(range(6, 26))
    assert (always.steps, always.error) == ({"parse": {"pages": 3}}, always.history[-1].error)
    assert "in flaky" in always.history[0].traceback and "Traceback" not in always.error

    [timed_out] = tasks[1].item("0").history
    assert "timed out" in timed_out.error and "asyncio.sleep(60)" in timed_out.traceback

    listing, finish = tasks[2].failed_runs()
    assert (listing.of, listing.error, finish.of) == ("listing", tasks[2].status().error, "on_finish")
    assert "in broken_listing" in listing.traceback and "in broken_finish" in finish.traceback
    assert "fanout_core" not in finish.traceback
    assert finish.error == tasks[2].status().finish_error == "RuntimeError: no table"

    assert sweep(app.backend.db, keep_days=0).deleted_tasks == 3
    assert query(url, "SELECT 1 FROM fanout.failed_run") == []


def test_deaths_name_the_worker_that_was_lost(app, url):
    job = app.job("work")(print)
    worker = HandWorker(app)
    task = job.submit([0])
    [run] = worker.settle_and_claim(free_threads=1)
    assert worker.settle_and_claim([run._replace(outcome=Outcome.DIED, payload="killed")], free_threads=1)
    query(url, "UPDATE fanout.worker SET expires_at = now()")
    assert workers.reclaim(app.backend.db, worker.owner.worker) == 1
    died, lapsed = task.item("0").history
    assert (died.error, died.traceback) == ("killed", None) and "whole worker was lost" in lapsed.error
    assert died.worker == lapsed.worker == f"{socket.gethostname()}:{os.getpid()}"
