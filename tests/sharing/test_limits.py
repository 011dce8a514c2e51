"""What `ctx.limit` promises."""

import socket
import time
from itertools import pairwise

import pytest

from fanout_core import RetryLater
from fanout_core.api import operating
from fanout_core.runtime.limits.permit import STALE_GRANT
from fanout_core.runtime.run import limit_block
from fanout_core.store.run import permits
from tests.sharing.watching import heaviest_window, limit, outcome, wait_for_line
from tests.support.postgres import query
from tests.support.waiting import wait_until


class TooManyRequests(Exception):
    status_code = 429

    def __init__(self, **headers):
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


@pytest.fixture
def grants(monkeypatch):
    """The start that each call was given, as the handler's own clock reading would include the machine's load."""
    given, sync = [], permits.sync

    def recording(db, *arguments):
        reply = sync(db, *arguments)
        given.extend(db.rows("SELECT charged_before::float8, date_part('epoch', at) FROM fanout.limit_window"))
        return reply

    monkeypatch.setattr(permits, "sync", recording)
    return given


@pytest.mark.slow
def test_costs_stay_within_every_window_and_are_spread_evenly(app, start, grants):
    app.limit("api", rate="100/0.5s")
    costs = [5] * 18 + [90, 10, 100, 0, 1, 50, 50]

    @app.job("weigh")
    def weigh(item, ctx):
        with ctx.limit("api", cost=item.data):
            pass

    start()
    assert weigh.submit(costs).wait(30).succeeded == len(costs)
    spends = [*sorted(set(grants)), (sum(costs), None)]
    calls = [(at, after - before) for (before, at), (after, _) in pairwise(spends)]
    assert sorted(cost for _, cost in calls) == sorted(filter(None, costs))
    assert heaviest_window(calls, 0.5) <= 100
    assert all(later - at >= cost * 0.5 / 100 for (at, cost), (later, _) in pairwise(calls))


@pytest.mark.parametrize(
    ("names", "cost", "error"),
    [
        (["outer"], 101, "a cost of 101 can never fit the limit 'outer'"),
        (["outer"], -1, "cost must be a number"),
        (["inner"], 10**400, "cost must be a number"),
        (["inner"], float("nan"), "cost must be a number"),
        (["nope"], 1, "unknown limit 'nope'; declared with app.limit: outer, inner"),
        (["outer", "outer"], 1, "could deadlock"),
        (["inner", "outer"], 1, "could deadlock"),
    ],
    ids=["too heavy", "negative", "huge", "nan", "unknown", "twice", "out of order"],
)
def test_what_could_never_work_fails_at_once_and_frees_its_permits(app, start, names, cost, error):
    app.limit("outer", concurrency=1, rate="100/second")
    app.limit("inner", concurrency=1)

    def take(ctx, names, cost):
        if names:
            with ctx.limit(names[0], cost):
                take(ctx, names[1:], cost)

    @app.job("nest")
    def nest(item, ctx):
        take(ctx, *((names, cost) if item.data == "bad" else (["outer", "inner"], 1)))

    start(threads=1)
    task = nest.submit(["bad", "good"])
    task.wait(30)
    bad, good = task.items()
    assert (bad.state, bad.attempts, good.state) == ("failed", 1, "succeeded")
    assert error in bad.error


@pytest.mark.slow
def test_waiters_go_in_order_share_statements_and_spend_no_timeout(app, start, monkeypatch):
    app.limit("api", concurrency=1)
    entered, syncs, sync = [], [], permits.sync
    monkeypatch.setattr(permits, "sync", lambda *args: syncs.append(time.monotonic()) or sync(*args))

    @app.job("queue_up", timeout=1, retries=0)
    def queue_up(item, ctx):
        with ctx.limit("api"):
            entered.append(item.data)

    operating.set_limit(app, "api", concurrency=0)
    start()
    tasks = []
    for number in range(6):
        tasks.append(queue_up.submit([number]))
        wait_for_line(app, running=0, waiting=number + 1)
    seen = len(syncs)
    wait_until(lambda: len(syncs) >= seen + 5)
    # Six waiters together ask twice a second, so by now each has also waited past its timeout.
    assert syncs[seen + 4] - syncs[seen] > 1.4

    operating.reset_limit(app, "api")
    assert [task.wait(30).succeeded for task in tasks] == [1] * 6
    assert entered == list(range(6))


def test_a_cancel_ends_the_waiters_and_records_the_holder(app, start, gate):
    app.limit("api", concurrency=1)
    entered = []

    @app.job("hold")
    def hold(item, ctx):
        with ctx.limit("api"):
            entered.append(item.key)
            gate.wait()

    start()
    task = hold.submit(range(5))
    wait_for_line(app, running=1, waiting=4)
    wait_until(lambda: entered)
    task.cancel()
    wait_until(lambda: task.status().cancelled == 4)
    gate.set()
    assert outcome(task.wait(30)) == ("cancelled", 1, 0, 4)
    assert len(entered) == 1


def test_a_drain_lets_a_running_item_through_a_free_limit(app, start, gate):
    app.limit("api", concurrency=1)

    @app.job("late")
    def late(item, ctx):
        gate.wait()
        with ctx.limit("api"):
            return "called"

    start()
    task = late.submit([0])
    wait_until(lambda: any(claim.key for claim in app.broker.session.dispatcher.active_claims.running()))
    app.broker.session.drain()
    gate.set()
    assert task.wait(10).succeeded == 1


@pytest.mark.parametrize(
    ("error", "shut_for"),
    [
        (TooManyRequests(Retry_After="600"), 600),
        (RetryLater(600), 600),
        (RetryLater(1e300), 86400),
        (ExceptionGroup("calls", [ValueError(), TooManyRequests(Retry_After="600")]), 600),
    ],
    ids=["429", "RetryLater", "for ever", "in a group"],
)
def test_a_refusal_holds_the_limit_until_an_operator_resets_it(app, start, error, shut_for):
    app.limit("api", concurrency=5)

    @app.job("ask", backoff=600)
    def ask(item, ctx):
        with ctx.limit("api"):
            if item.data == "refused":
                raise error

    start()
    refused = ask.submit(["refused"])
    wait_until(lambda: [item.attempts for item in refused.items("pending")] == [1])
    wait_for_line(app, running=0, waiting=0)  # The hold is written with the release, which may follow the outcome.
    assert shut_for - 60 < limit(app).shut_for <= shut_for
    other = ask.submit(["fine"])
    wait_for_line(app, running=0, waiting=1)
    operating.reset_limit(app, "api")
    assert other.wait(30).succeeded == 1


def test_a_refused_run_keeps_its_permit_until_the_limit_is_held(app, start, monkeypatch):
    app.limit("api", concurrency=1)
    held, sync = [], permits.sync

    def slow_to_hold(db, process, number, news, *others):
        if "api" in news and news["api"].hold:
            time.sleep(0.3)  # Time enough for the run to be settled first, were nothing to hold it back.
            held.append(limit(app).running)
        return sync(db, process, number, news, *others)

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            raise RetryLater(600)

    monkeypatch.setattr(permits, "sync", slow_to_hold)
    start()
    ask.submit([0])
    assert wait_until(lambda: held) == [1]


@pytest.mark.parametrize("rate", [None, "1000000/second"])
def test_lowering_a_rate_after_a_heavy_call_delays_the_next_by_one_period_at_most(app, start, rate):
    app.limit("api", rate=rate)

    @app.job("weigh")
    def weigh(item, ctx):
        with ctx.limit("api", cost=item.data):
            pass

    start()
    assert weigh.submit([10**6]).wait(30).succeeded == 1
    operating.set_limit(app, "api", rate="1/0.2s")
    assert weigh.submit([1]).wait(10).succeeded == 1


def test_a_run_that_ends_inside_a_limit_leaves_nothing_behind(app, start):
    app.limit("api", concurrency=1)
    kept = []

    def pages(ctx):
        with ctx.limit("api"):
            yield from range(10)

    @app.job("skim", retries=0, timeout=0.5)
    def skim(item, ctx):
        kept.append(pages(ctx))
        first = next(kept[-1])
        while item.data == "spin":
            time.sleep(0.01)
        return first

    start(threads=1)
    task = skim.submit(["a", "b", "spin", "c"])
    task.wait(30)
    assert [item.error for item in task.items()] == [None, None, "TimeoutError: timed out after 0.5 s", None]
    wait_for_line(app, running=0, waiting=0)
    for generator in kept:
        generator.close()


def test_a_run_that_sleeps_through_its_turn_asks_for_another(app, url, start, monkeypatch):
    app.limit("api", rate="100/minute")
    block = limit_block.LimitBlock
    delays, seconds_until = iter([STALE_GRANT + 0.1]), block._seconds_until
    monkeypatch.setattr(block, "_seconds_until", lambda self, turn: seconds_until(self, turn) + next(delays, 0))

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            return query(url, "SELECT count(*) FROM fanout.limit_window")[0][0]

    start()
    task = ask.submit([0])
    task.wait(30)
    assert [item.result for item in task.items()] == [2]


def test_a_timeout_that_lands_as_a_block_is_left_does_not_refuse_the_clean_up(app, start):
    app.limit("api", concurrency=1)
    cleaned = []

    @app.job("reads", timeout=0.2, retries=0)
    def reads(item, ctx):
        ours, theirs = socket.socketpair()
        ours.settimeout(0.6)
        try:
            with ctx.limit("api"):
                ours.recv(1)
        finally:
            ours.close()
            theirs.close()
            with ctx.limit("api"):
                cleaned.append(1)

    start()
    task = reads.submit([0])
    task.wait(30)
    assert "timed out" in next(task.items()).error and cleaned
