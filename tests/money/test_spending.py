"""Spending is counted once, and budgets and samples pause a task."""

import asyncio
import threading
import time
from contextlib import closing
from decimal import Decimal

import pytest

from fanout_core import Fanout, InvalidInput, PermanentError
from fanout_core.model.states import Outcome
from fanout_core.store.run import spending
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing import call_handler
from tests.support.by_hand import HandWorker
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def paused(task):
    wait_until(lambda: task.status().state == "paused" and not list(task.items("processing")))
    return task.status()


def test_every_run_counts_however_it_ends_and_sums_are_exact(app, start):
    @app.job("paid", retries=1, backoff=0, timeout=0.3)
    def paid(item, ctx):
        ctx.spend(usd=0.1, tokens=7)
        ctx.spend(usd=Decimal("0.2"))
        if item.data == "fails":
            raise PermanentError("no")
        if item.data == "retried" and ctx.attempt == 1:
            raise ConnectionError
        while item.data == "hangs":
            time.sleep(0.005)

    @paid.on_finish
    def summary(task, ctx):
        return ctx.step("summary", lambda: ctx.spend(usd=10) or "done")

    start()
    task = paid.submit(["works", "fails", "retried", "hangs"])
    status = task.wait(60)
    assert (status.succeeded, status.failed, status.result) == (2, 2, "done")
    assert status.spent == status.projected == {"usd": Decimal("11.8"), "tokens": 42}
    assert [str(item.spent["usd"]) for item in task.items()] == ["0.3", "0.3", "0.6", "0.6"]
    assert status.as_dict()["spent"] == {"tokens": "42", "usd": "11.8"}
    assert next(task.events()).data["spent"] == {"tokens": "42", "usd": "11.8"}


def test_a_replaced_run_counts_and_a_repeated_or_older_report_does_not(app):
    task = app.job("paid")(lambda item, ctx: None)
    worker = HandWorker(app)
    task = task.submit([1])
    [first] = worker.settle_and_claim(free_threads=1)
    [second] = worker.settle_and_claim([first._replace(outcome=Outcome.RELEASED)], free_threads=1)
    worker.settle_and_claim([second])
    for run, usd in [(second, 2), (first, 3), (first, 3), (first, 1), (first, 5)]:
        spending.record(worker.db, [spending.Spending(run.task_id, run.position, run.token, {"usd": Decimal(usd)})])
    assert task.status().spent == next(task.items()).spent == {"usd": 7}


def test_a_report_whose_reply_is_lost_counts_once(url):
    with Proxy(url) as proxy, closing(Fanout(proxy.url)) as app:
        job = app.job("paid")(lambda item, ctx: ctx.spend(usd=1))
        with inline_worker(app):
            lost = proxy.lose_reply_to(b"record_spending")
            status = job.submit(range(20)).wait(60)
    assert lost.is_set()
    assert (status.succeeded, status.spent) == (20, {"usd": 20})


@pytest.mark.parametrize("pays", ["first", "last"])
def test_a_budget_stops_the_task_at_what_it_can_pay_and_a_new_one_carries_on(app, start, pays):
    app.queue("default", concurrency=50, per_process=50)
    running, peak = set(), []

    @app.job("paid")
    async def paid(item, ctx):
        running.add(item.key)
        peak.append(len(running))
        ctx.spend(usd=0.02 if pays == "first" else 0)
        await asyncio.sleep(0.02)
        ctx.spend(usd=0.02 if pays == "last" else 0)
        running.remove(item.key)

    start()
    task = paid.submit(range(1000), budget={"usd": 10})
    status = paused(task)
    assert (status.succeeded, status.spent, status.projected) == (500, {"usd": 10}, {"usd": 20})
    assert (status.paused_by, status.budget) == ("budget", {"usd": 10})
    assert "budget of 10 usd" in task.waiting().message
    assert max(peak) > 25

    task.resume()
    assert paused(task).succeeded == 500
    task.resume(budget={"usd": "12.01"})
    assert paused(task).succeeded == 600
    task.resume(budget={"usd": 20})
    status = task.wait(60)
    assert (status.state, status.succeeded, status.spent) == ("completed", 1000, {"usd": 20})


def test_a_budget_for_a_few_items_holds_and_holds_no_other_task_back(app, start):
    app.queue("default", concurrency=None)
    job = app.job("paid")(lambda item, ctx: ctx.spend(usd=1, tokens=10))
    start(threads=30)
    tasks = [job.submit(range(300), budget=budget) for budget in ({"usd": 3.5}, {"usd": 99, "tokens": 50}, {"usd": 0})]
    assert job.submit(range(300)).wait(60).succeeded == 300
    assert [paused(task).succeeded for task in tasks] == [3, 5, 0]
    tasks[0].resume(budget={})
    assert tasks[0].wait(60).succeeded == 300


def test_cached_items_do_not_make_the_new_ones_after_them_look_free(app, start):
    app.queue("default", concurrency=200, per_process=200)

    @app.job("paid")
    async def paid(item, ctx):
        async def ask():
            await asyncio.sleep(0.1)
            ctx.spend(usd=1)

        await ctx.astep("ask", ask, key=item.data, cache=600)

    start()
    paid.submit(range(30)).wait(60)
    status = paused(paid.submit(range(300), budget={"usd": 20}))
    assert (status.succeeded, status.spent) == (50, {"usd": 20})


def test_a_budgets_pause_calls_off_waiters_unless_they_would_pay_twice(app, start):
    app.limit("api", concurrency=1)
    calls, holding, lined_up = [], threading.Event(), threading.Barrier(4)

    @app.job("paid")
    def paid(item, ctx):
        if item.data == "cheap":
            return ctx.spend(usd=0.01)
        if item.data == "dear":
            with ctx.limit("api"):
                holding.set()
                lined_up.wait(30)
                ctx.spend(usd=100)
                return wait_until(lambda: len(list(task.items("processing"))) == 2)
        holding.wait(30)
        if item.data == "has paid":
            ctx.spend(usd=0.01)
        elif item.data == "has stored":
            ctx.step("parse", lambda: ctx.spend(usd=0.01))
        lined_up.wait(30)
        with ctx.limit("api"):
            calls.append(item.data)

    task = paid.submit(["cheap"] * 3, budget={"usd": 10})
    start()
    task.wait(60)  # Four may run once three have shown their cost.
    task.add(["dear", "has paid", "has stored", "fresh"])
    status = paused(task)
    assert (calls, status.succeeded, status.failed) == (["has paid"], 5, 0)
    assert [item.attempts for item in task.items("pending")] == [0, 0]


@pytest.mark.parametrize("total", [50, 2500])
def test_a_sample_is_spread_evenly_and_gives_a_projection(app, start, total):
    job = app.job("paid")(lambda item, ctx: ctx.spend(usd=0.25))
    start()
    task = job.submit(range(total), sample=10)
    status = paused(task)
    assert [item.data for item in task.items("succeeded")] == list(range(0, total, total // 10))
    assert (status.paused_by, status.projected) == ("sample", {"usd": Decimal(total) / 4})
    task.resume()
    assert task.wait(60).spent == {"usd": Decimal(total) / 4}
    assert job.submit(range(3), sample=10).wait(60).succeeded == 3


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), Decimal("sNaN"), None, True, "ten", [1], 10**16])
def test_a_bad_amount_is_refused_by_name(amount):
    app = Fanout()
    job = app.job("paid")(lambda item, ctx: ctx.spend(tokens=1, usd=amount))
    with pytest.raises(InvalidInput, match="budget usd must be a number"):
        job.submit([1], budget={"usd": amount})
    with pytest.raises(PermanentError, match="spend usd must be a number"):
        call_handler(job)


def test_other_bad_input():
    app = Fanout()

    @app.job("paid")
    def paid(item, ctx):
        for number in range(item.data):
            ctx.spend(**{f"n{number}": 1})

    assert len(call_handler(paid, 20).spent) == 20
    with pytest.raises(PermanentError, match="at most 20 names; n20"):
        call_handler(paid, 21)
    for options, text in [
        ({"budget": 50}, "names with amounts"),
        ({"budget": {"$": 1}}, "name"),
        ({"sample": 0}, "sample"),
    ]:
        with pytest.raises(InvalidInput, match=text):
            paid.submit([1], **options)
