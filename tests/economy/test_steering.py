"""Pausing, cancelling, budgets, the time limit, stopped scripts, and what can be seen meanwhile."""

import asyncio

import pytest

from fanout_core import Conflict
from fanout_core.api.script.running import Runner
from fanout_core.supervisor.inline import inline_worker
from tests.economy.app import QUICK
from tests.economy.conftest import both, calls_out, prompts, run
from tests.support.postgres import query, tables_with
from tests.support.results import results
from tests.support.vendor import PRICE
from tests.support.waiting import wait_until


def hold(shop, held=True):
    shop.held = lambda batch: held


@both
@pytest.mark.parametrize("by", ["time", "resume"])
def test_when_economy_ends_open_batches_are_collected_and_only_the_rest_pays_full_price(app, url, shop, work, by):
    hold(shop)
    shop.done_by_cancel = 3
    with inline_worker(app):
        task = work.submit(range(5), economy=3600)
        wait_until(lambda: calls_out(task) == 5)
        if by == "time":
            assert query(url, "UPDATE fanout.task SET full_price_at = full_price_at - interval '3599.9 s' RETURNING id")
        else:
            task.resume(economy=False)
        status = task.wait(60)
    assert results(task) == prompts(shop) == list("01234")
    assert (shop.sizes, len(shop.plain), status.spent["usd"], shop.leftovers) == ([5], 2, 3 * PRICE / 2 + 2 * PRICE, [])


@both
def test_a_cancelled_task_is_done_only_when_its_batches_are_cancelled_and_counted(app, url, shop, work):
    hold(shop)
    shop.done_by_cancel = 2
    work.on_finish(lambda task: str(task.status().spent["usd"]))
    with inline_worker(app):
        task = work.submit([f"document {n}" for n in range(5)], economy=True)
        wait_until(lambda: calls_out(task) == 5)
    task.cancel()
    assert (task.status().state, task.status().done) == ("cancelled", False)
    with pytest.raises(Conflict):
        task.delete()
    with inline_worker(app):
        status = task.wait(60)
        assert (status.cancelled, status.result, len(list(task.calls()))) == (5, str(PRICE), 2)
        assert (shop.batches[0].status, shop.leftovers) == ("cancelled", [])
        hold(shop, False)
        task.retry_failed()
        assert (task.wait(60).succeeded, shop.sizes) == (5, [5, 3])
    task.delete()
    assert tables_with(url, "document 1") == set()


def test_cancelling_before_the_order_leaves_no_request_behind(app, url, shop, asker):
    ask = asker(api_key=lambda: {}["KEY"])
    task = run(app.job("work", **QUICK)(lambda item, ctx: ask("secret" + "prompt")), range(3))
    assert tables_with(url, "secretprompt") == {"request"}
    task.cancel()
    assert (task.status().done, tables_with(url, "secretprompt")) == (True, set())


def test_a_paused_task_collects_what_is_out_and_orders_no_more(app, shop, ask):
    hold(shop)
    job = app.job("work", **QUICK)(lambda item, ctx: ask(ask(item.data) + "a"))
    with inline_worker(app):
        task = job.submit(range(3), economy=True)
        wait_until(lambda: calls_out(task) == 3)
        task.pause()
        hold(shop, False)
        wait_until(lambda: not task.waiting().batches)
        assert (task.status().state, task.status().spent["usd"], shop.sizes) == ("paused", 3 * PRICE / 2, [3])
        task.resume()
        assert (task.wait(60).succeeded, shop.sizes) == (3, [3, 3])


@pytest.mark.parametrize("name", ["usd", "tokens"])
def test_a_budget_counts_requests_when_they_are_ordered(app, shop, ask, name):
    each = {"usd": PRICE / 2, "tokens": 1200}[name]
    job = app.job("work", **QUICK)(lambda item, ctx: ask(ask(item.data) + "a"))
    task = run(job, range(30), budget={name: 21 * each})
    status = task.status()
    assert (status.paused_by, status.spent["usd"]) == ("budget", shop.usd)
    assert 18 * each <= status.spent[name] <= 21 * each
    assert status.succeeded >= 5
    task.resume({name: 100 * each})
    assert (task.run(progress=False).status().succeeded, len(prompts(shop)), shop.plain) == (30, 60, [])


def test_one_items_calls_are_held_to_the_budget_too(app, shop, ask):
    @app.job("work", **QUICK)
    async def work(item, ctx):
        await ask.later("first")
        return await asyncio.gather(*(ask.later(n) for n in range(10, 30)))

    status = run(work, [1], budget={"usd": 6 * PRICE / 2}).status()
    assert (status.paused_by, status.spent["usd"] == shop.usd, 5 <= len(prompts(shop)) <= 6) == ("budget", True, True)


@pytest.mark.parametrize("items", [30, pytest.param(2500, marks=pytest.mark.slow)])
def test_an_ample_budget_has_everything_out_at_once(shop, work, items):
    assert (run(work, range(items), budget={"usd": 1000}).status().succeeded, shop.sizes) == (items, [items])


def test_a_day_with_a_batch_open(app, url, shop, ask):
    hold(shop)
    job = app.job("work", backoff=0.2)(lambda item, ctx: ask(item.data))
    with inline_worker(app):
        task = job.submit(range(3), economy=True)
        wait_until(lambda: calls_out(task) == 3 and task.waiting().reason == "economy")
        waiting = task.waiting()
    [batch] = waiting.batches
    assert (batch.provider, batch.id) == ("llm", shop.batches[0].id)
    assert waiting.message == f"3 calls out since {batch.since:%Y-%m-%d %H:%M:%S} UTC, in llm's {batch.id}"
    assert query(url, "SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL") == [(0,)]

    query(url, "UPDATE fanout.task SET progress_at = now() - interval '1 day'")
    query(url, "UPDATE fanout.queue SET mtime = now() - interval '1 day'")
    query(url, "UPDATE fanout.queue SET due_at = now() + interval '1 hour' WHERE position < 0")
    assert query(url, f"SELECT fanout.in_doubt('{{{task.id}}}', 1000, 60), fanout.demand()") == [([], 0)]
    query(url, "UPDATE fanout.queue SET due_at = now() WHERE position < 0")
    assert query(url, "SELECT fanout.demand()") == [(1,)]
    query(url, "DELETE FROM fanout.queue WHERE position < 0")
    assert query(url, f"SELECT fanout.repair_task({task.id})") == [("collector",)]
    hold(shop, False)
    with inline_worker(app):
        assert (task.wait(60).succeeded, shop.sizes) == (3, [3])


def stopped(app, shop, job, items, calls, **options):
    """The task of a script that was interrupted with its calls out."""
    hold(shop)
    runner = Runner(app.backend, None, False)
    task = job._submit_to_run(items, {"economy": True} | options)
    ended = runner.start(task)
    wait_until(lambda: calls_out(task) == calls)
    runner.interrupt()
    ended.result(60)
    return task


@both
@pytest.mark.parametrize("key", [None, "monday"])
def test_a_script_that_was_stopped_collects_when_it_is_run_again(app, shop, work, key):
    first = stopped(app, shop, work, range(3), 3, key=key)
    assert "3 calls out" in first.waiting().message
    looks = iter(range(1000))
    shop.held = lambda batch: next(looks) < 3
    second = run(work, range(3 if key else 4), key=key)
    assert results(second) == prompts(shop) == list("012" if key else "0123")
    assert (shop.sizes, shop.leftovers) == ([3] if key else [3, 1], [])
    assert sum(task.status().spent["usd"] for task in {first, second}) == shop.usd


def test_so_does_one_with_subtasks(app, shop, work):
    whole = app.job("whole", **QUICK)(lambda item, ctx: results(ctx.map("parts", work, list(item.data))))
    stopped(app, shop, whole, ["ab", "cd"], 4)
    hold(shop, False)
    assert (results(run(whole, ["ab", "cd"])), shop.sizes, shop.leftovers) == ([["a", "b"], ["c", "d"]], [4], [])


def test_a_run_of_other_items_leaves_the_stopped_ones_batch_alone_and_one_without_economy_cancels_it(app, shop, work):
    stopped(app, shop, work, list("abc"), 3)
    shop.held, shop.done_by_cancel = lambda batch: batch.size == 3, 1
    assert (results(run(work, ["x"])), results(run(work, ["z"], economy=False))) == (["x"], ["z"])
    assert shop.batches[0].status == "in_progress"
    assert (results(run(work, list("abc"), economy=False)), prompts(shop)) == (list("abc"), list("abcxz"))
    assert len(shop.plain) == 3


def test_a_rerun_at_full_price_leaves_a_running_tasks_batch_alone(app, shop, work):
    hold(shop)
    with inline_worker(app):
        task = work.submit(range(3), economy=True)
        wait_until(lambda: calls_out(task) == 3)
        assert task.rerun(economy=False).wait(60).succeeded == 3
        assert [batch.status for batch in shop.batches] == ["in_progress"]


def test_a_listed_model_has_its_listed_batch_price_or_else_half(app, shop, asker):
    ask = asker(prices=None)
    job = app.job("work", **QUICK)(lambda item, ctx: ask(1, model=item.data))
    models = ["gpt-4.1", "gpt-4.1-nano", "deepseek-chat"]
    full, cheap = ([call.usd for call in run(job, models, economy=each).calls()] for each in (False, True))
    assert all(whole / 2 <= less < whole * 3 / 4 for whole, less in zip(full, cheap, strict=True))


@pytest.mark.parametrize("out", ["items", "on_finish"])
def test_a_cancelled_task_closes_though_its_subtasks_on_finish_makes_a_call(app, shop, ask, work, out):
    work.on_finish(lambda task: ask("summary"))
    whole = app.job("whole", **QUICK)(lambda item, ctx: ctx.map("parts", work, ["a", "b"]).id)
    shop.held = lambda batch: batch.size == 2 if out == "items" else batch.size == 1
    with inline_worker(app):
        task = whole.submit([1], economy=True)
        wait_until(lambda: calls_out(task) == (2 if out == "items" else 1))
        task.cancel()
        shop.held = lambda batch: batch.size == 2
        task.wait(8)
    assert (shop.plain, shop.leftovers, prompts(shop).count("summary")) == ([], [], 1)


def test_a_task_that_closes_keeps_the_request_of_a_subtasks_on_finish(app, url, shop, ask):
    part = app.job("part", **QUICK)(lambda item, ctx: item.data)
    part.on_finish(lambda task: ask("summary"))

    @app.job("whole", retries=0, **QUICK)
    def whole(item, ctx):
        try:
            ctx.map("parts", part, [1])
        finally:  # It fails its item, and so closes its task, before the request is ordered.
            wait_until(lambda: query(url, "SELECT 1 FROM fanout.request"))
            raise ValueError

    with inline_worker(app, 4):
        task = whole.submit([1], economy=True)
        assert task.wait(8).failed == 1
        wait_until(lambda: not query(url, "SELECT 1 FROM fanout.task WHERE finishing"), timeout=8)
    assert (prompts(shop), shop.plain, shop.leftovers) == (["summary"], [], [])
