"""A budget holds at a cap of 500, by what the handlers themselves say they paid."""

import asyncio
import random
import statistics
import time
from decimal import Decimal

import pytest

from fanout_core.api import operating
from fanout_core.store.operation import overview
from fanout_core.store.run import spending
from fanout_core.upkeep import sweep
from tests.counting.test_plans import rows_read
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until

CAP = 500
MANAGERS = "SELECT 1 FROM fanout.queue WHERE position = -1"


@pytest.fixture(autouse=True)
def wide(app):
    app.queue("default", concurrency=CAP, per_process=CAP)


@pytest.fixture
def bill():
    return []


@pytest.fixture
def priced(app, bill):
    """An item's data is its price, or None to report nothing. A dear call takes longer, and is reported at its end."""

    @app.job("priced")
    async def priced(item, ctx):
        bill.append(item.data or 0)
        await asyncio.sleep(0.01 * (item.data or 0))
        if item.data is not None:
            ctx.spend(usd=item.data)

    return priced


def stopped(task):
    status = task.wait(90, stop_on_pause=True)
    assert (status.paused_by, status.failed) == ("budget", 0)
    return status


@pytest.mark.parametrize(
    ("name", "price", "most", "spent"),
    [("USD", 1, 6, "only usd"), ("usd", None, 20, "nothing")],
    ids=["misspelt", "free"],
)
def test_a_budget_that_measures_nothing_pauses_and_says_why(priced, bill, start, name, price, most, spent):
    start()
    priced.submit([1]).wait(60)  # That the job has spent before is no excuse.
    bill.clear()
    task = priced.submit([price] * 2000, budget={name: 5000})
    assert f"its budget names {name}, but its items have spent {spent};" in stopped(task).error
    assert 3 <= len(bill) <= most
    before = len(bill)
    task.resume()  # The handler may have been mended.
    stopped(task)
    assert before < len(bill) <= before + 20


def test_items_from_the_cache_neither_pause_a_budget_nor_pass_for_a_projection(app, start):
    @app.job("cached")
    def cached(item, ctx):
        ctx.step("ask", lambda: ctx.spend(usd=1), key=item.data, cache=600)

    start()
    cached.submit(range(60)).wait(60)
    task = cached.submit(range(60), sample=5, budget={"usd": 1})
    status = task.wait(60, stop_on_pause=True)
    assert (status.paused_by, status.projected) == ("sample", {})
    assert "the cost of the rest is unknown" in status.error
    task.resume()
    status = task.wait(60, stop_on_pause=True)
    assert (status.succeeded, status.spent) == (60, {})


@pytest.fixture
def ordering(app, bill):
    @app.job("ordering")
    def ordering(item, ctx):
        ctx.step("order", lambda: bill.append(item.data))
        ctx.sleep("delivery", ctx.params["seconds"])
        ctx.spend(usd=1)

    return ordering


def test_items_that_order_sleep_and_then_learn_the_price_count_while_they_sleep(ordering, bill, start):
    start()
    task = ordering.submit(range(100), params={"seconds": 0.2}, budget={"usd": 5})
    assert stopped(task).succeeded == 5
    assert sorted(bill) == [item.data for item in task.items("succeeded")]


@pytest.mark.parametrize("paused", [True, False])
def test_items_that_have_begun_count_first_under_a_new_budget(ordering, bill, start, url, paused):
    start()
    task = ordering.submit(range(30), params={"seconds": 3600}, sample=10)
    wait_until(lambda: query(url, "SELECT count(*) FROM fanout.item WHERE sleeping") == [(10,)])
    if paused:
        task.pause()
    query(url, "UPDATE fanout.task SET sample = NULL")
    query(url, "UPDATE fanout.task SET finished = 5")  # As if five had shown their cost, so that six may be out.
    task.resume(budget={"usd": 5})
    wait_until(lambda: getattr(task.waiting(), "reason", None) == "budget" and not query(url, MANAGERS))
    assert query(url, "SELECT count(*), count(due_at) FROM fanout.queue") == [(10, 10)]
    assert len(bill) == 10


@pytest.mark.parametrize("cheap", [0.001, 0, None])
def test_cheap_items_at_the_front_do_not_make_the_dear_ones_look_cheap(priced, bill, start, cheap):
    start()
    stopped(priced.submit([cheap] * 60 + [1] * 940, budget={"usd": 20}))
    assert 19 <= sum(bill) <= 1.25 * 20


@pytest.mark.slow
def test_uneven_costs_where_dear_calls_take_longer(priced, bill, start):
    start()
    shares = []
    for seed in range(5):
        bill.clear()
        draw = random.Random(seed).lognormvariate
        stopped(priced.submit([round(draw(0, 1.5), 3) for _ in range(3000)], budget={"usd": 300}))
        shares.append(sum(bill) / 300)
    assert min(shares) > 0.95 and statistics.median(shares) <= 1.3, shares


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "budget"),
    [
        ([1000] * 5, 200),
        pytest.param([1] + [1000] * 30, 200, marks=pytest.mark.slow),
        pytest.param([1000] * 5, 2500, marks=pytest.mark.slow),
    ],
    ids=["the first is too dear", "the first is tiny", "some end"],
)
def test_parts_are_dispatched_under_their_roots_budget(app, priced, bill, start, sizes, budget):
    @app.job("whole")
    def whole(item, ctx):
        return ctx.map("parts", priced, [1] * item.data).status().succeeded

    start()
    task = whole.submit(sizes, budget={"usd": budget})
    assert f"of its budget of {budget} usd" in stopped(task).error
    assert 0.8 * budget <= sum(bill) <= 1.25 * budget
    task.resume(budget={"usd": budget + 1100})
    stopped(task)
    assert budget < sum(bill) <= 1.25 * (budget + 1100)
    assert task.item("0").result == sizes[0]


def test_a_budget_that_comes_late_takes_back_what_was_dispatched(app, priced, bill, start):
    operating.set_queue(app, "default", 0)
    start()
    task = priced.submit([1] * 3000)
    wait_until(lambda: overview.queues(app.backend.db)[0].ready == 3000)
    task.resume(budget={"usd": 10})
    operating.reset_queue(app, "default")
    assert stopped(task).succeeded == sum(bill) == 10


def test_a_dear_item_takes_back_those_that_wait(app, priced):
    hand = HandWorker(app)
    priced.submit([1] * 400, budget={"usd": 100})
    hand.dispatch()

    def run_at(price, most=CAP):
        runs = hand.settle_and_claim(free_threads=most)
        paid = [spending.Spending(run.task_id, run.position, run.token, {"usd": Decimal(price)}) for run in runs]
        spending.record(hand.db, paid)
        hand.settle_and_claim(runs)
        return len(runs)

    assert [run_at("0.01") for _ in range(6)] == [1, 2, 4, 8, 16, 32]
    assert (run_at(20, most=1), run_at(20)) == (1, 3)


def test_equal_costs_and_an_ample_budget_reach_full_speed_within_ten_rounds(app, start):
    calls, rounds = [], []

    @app.job("even")
    async def even(item, ctx):
        calls.append(mine := len(rounds))
        while len(rounds) == mine:
            await asyncio.sleep(0.02)
        ctx.spend(usd=1)

    def all_that_may_have_begun():
        """A round ends once every item that is out is in its call."""
        status, begun = task.status(), len(calls)
        out = overview.queues(app.backend.db)[0]
        return status.succeeded == sum(rounds) < begun == sum(rounds) + min(out.ready + out.running, CAP)

    start()
    task = even.submit(range(2000), budget={"usd": 1_000_000})
    try:
        while len(rounds) < 10:
            wait_until(all_that_may_have_begun)
            rounds.append(len(calls) - sum(rounds))
    finally:
        task.cancel()
        while not task.status().done:
            rounds.append(0)
            time.sleep(0.02)
    assert rounds[9] == CAP, rounds


@pytest.mark.parametrize("total", [3000, pytest.param(300_000, marks=pytest.mark.slow)])
def test_what_a_budget_holds_back_costs_an_idle_worker_nothing(app, url, priced, total):
    hand = HandWorker(app)
    task = priced.submit([1] * total, budget={"usd": 5})
    hand.dispatch()
    assert len(hand.settle_and_claim(free_threads=8)) == 1

    def look(session):
        session.rows(
            """SELECT fanout.claim(%(worker)s, %(process)s, %(epoch)s, 'default', '{}', '{priced.child}', 8, 0, 0,
                   500, true, '{}'), fanout.demand(), fanout.waiting_facts(%(task)s)""",
            hand.owner._asdict() | {"task": task.id},
        )

    assert rows_read(hand.db, look) < 50
    assert (task.waiting().reason, sweep(app.backend.db).lines()) == ("budget", [])
    query(url, "DELETE FROM fanout.queue")
    assert sweep(app.backend.db).restored_messages == 1
