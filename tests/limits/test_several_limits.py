"""Limits that are taken together or nested, and costs that are corrected."""

import threading
import time

import pytest

from fanout_core.api import operating
from fanout_core.runtime.limits.permit import Permit
from fanout_core.store.run import permits
from fanout_core.testing import call_handler
from tests.sharing.watching import heaviest_window, limit, outcome, wait_for_line
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


@pytest.fixture
def starts(monkeypatch):
    """The limits and the start that each call was given. A handler's own clock would include the machine's load."""
    given, resolve = [], Permit.resolve

    def recording(permit, start):
        if (first := resolve(permit, start)) and isinstance(start, float):
            given.append((list(permit.costs), start))
        return first

    monkeypatch.setattr(Permit, "resolve", recording)
    return given


@pytest.mark.slow
def test_a_dict_takes_all_its_limits_or_none(app, start):
    app.limit("a", concurrency=1)
    app.limit("b", concurrency=1)

    @app.job("take")
    def take(item, ctx):
        with ctx.limit(dict.fromkeys(item.data, 1)):
            return [limit(app, name).running for name in "ab"]

    operating.set_limit(app, "b", concurrency=0)
    start()
    both = take.submit(["ba"])
    wait_for_line(app, running=0, waiting=1, name="b")
    assert take.submit(["a"] * 3).wait(30).succeeded == 3
    wait_for_line(app, running=0, waiting=1, name="a")
    operating.reset_limit(app, "b")
    both.wait(30)
    assert [item.result for item in both.items()] == [[1, 1]]


def test_a_dict_gets_its_turn_between_two_busy_limits_and_no_concurrency_is_passed(app, start, gate):
    app.queue("default", concurrency=None)
    app.limit("a", concurrency=1)
    app.limit("b", concurrency=1)
    locks = {"a": threading.Lock(), "b": threading.Lock()}

    @app.job("take", retries=0)
    def take(item, ctx):
        for _ in range(5) if len(item.data) > 1 else iter(gate.is_set, True):
            with ctx.limit(dict.fromkeys(item.data, 1)):
                assert all(locks[name].acquire(blocking=False) for name in item.data)
                time.sleep(0.003)
                for name in item.data:
                    locks[name].release()

    start()
    busy = take.submit(["a", "b"] * 3)
    wait_until(lambda: len(list(busy.items("processing"))) == 6)
    assert outcome(take.submit(["ab"]).wait(60)) == ("completed", 1, 0, 0)
    gate.set()
    assert outcome(busy.wait(30)) == ("completed", 6, 0, 0)


def test_a_call_that_waits_for_one_rate_wastes_none_of_the_other(app):
    app.queue("default", concurrency=None)
    for name in "ab":
        app.limit(name, rate="1060/second")  # With the margin, a unit of cost takes a millisecond.
    job = app.job("take")(lambda item, ctx: None)
    worker = HandWorker(app)
    job.submit(range(6))
    runs = worker.settle_and_claim(free_threads=6)
    line = permits.Request(
        1, ["a", "b"], 0, ["Infinity"] * 2, [0, 0], [0, 0], 0, 0, 6, {}, False,
        [run.message_id for run in runs], [run.token for run in runs], [4, 1, 1, 4] * 3,
    )  # fmt: skip
    _, _, [reply] = worker.sync_limits({key: permits.News() for key in "ab"}, line)
    assert [round(1000 * delay) for delay in reply.answers] == [0, 4, 5, 9, 10, 14]


@pytest.mark.slow
def test_nested_blocks_never_pass_the_outer_rate(app, start, starts):
    app.queue("default", concurrency=None)
    app.limit("a", rate="5/0.25s")
    app.limit("b", rate="10000/second")

    @app.job("nest")
    def nest(item, ctx):
        with ctx.limit("a"), ctx.limit("b", cost=item.data):
            pass

    start(threads=24)
    nest.submit([10000]).wait(30)
    assert nest.submit([1] * 22).wait(30).succeeded == 22
    # Replies reach the process a little unevenly, so this window is shorter than the period.
    assert heaviest_window([(at, 1) for names, at in starts if names == ["b"]], 0.15) <= 5


@pytest.mark.parametrize(("estimate", "real", "charged"), [(100, 700, 800), (100, 100, 200)])
def test_a_real_cost_above_the_estimate_is_owed(app, start, estimate, real, charged):
    app.limit("tokens", rate="1000/0.5s")

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit({"tokens": estimate}) as grant:
            grant.correct("tokens", 1)
            grant.correct("tokens", real)
        with ctx.limit("tokens", cost=estimate):
            return limit(app, "tokens").spent

    start()
    task = ask.submit([0])
    task.wait(30)
    # The first correction may arrive alone, as credit that then lapses.
    assert charged <= next(task.items()).result <= charged + 99
    assert [use.cost for use in call_handler(ask).limits] == [real, estimate]


def test_a_real_cost_below_the_estimate_is_given_back(app, start):
    app.limit("tokens", rate="1000/hour")

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("tokens", cost=item.data) as grant:
            grant.correct("tokens", 0)

    start(threads=1)
    assert ask.submit([900] * 5).wait(30).succeeded == 5


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda ctx: ctx.limit({}), "needs at least one limit"),
        (lambda ctx: ctx.limit({"a": 1, "nope": 1}), "unknown limit 'nope'"),
        (lambda ctx: ctx.limit({"a": -1}), "cost must be a number"),
        (lambda ctx: ctx.limit({"a": 1}, 5), "one dict of names and costs"),
        (lambda ctx: ctx.limit(["a"]), "one dict of names and costs"),
        (lambda ctx: ctx.limit("a").__enter__().correct("b", 1), "did not take the limit 'b'"),
        (lambda ctx: ctx.limit("a").__enter__().correct("a", float("inf")), "cost must be a number"),
        (lambda ctx: (ctx.limit("b").__enter__(), ctx.limit({"a": 1, "b": 1}).__enter__()), "could deadlock"),
    ],
)
def test_misuse_is_refused_by_name(app, use, error):
    app.limit("a")
    app.limit("b")
    with pytest.raises(ValueError, match=error):
        call_handler(app.job("bad")(lambda item, ctx: use(ctx)))


@pytest.mark.slow
def test_calls_go_ahead_when_every_grant_is_slow(app, start, monkeypatch):
    app.limit("api", concurrency=2, rate="100/second")
    sync = permits.sync
    monkeypatch.setattr(permits, "sync", lambda *arguments: (sync(*arguments), time.sleep(1.05))[0])

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            pass

    start()
    assert ask.submit(range(2)).wait(60).succeeded == 2
    monkeypatch.undo()


def test_permits_that_the_database_wrongly_remembers_come_free(app, url, start):
    app.limit("api", concurrency=1)

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            pass

    start()
    ask.submit([0]).wait(30)
    wait_for_line(app, running=0, waiting=0)
    query(
        url,
        """UPDATE fanout.process SET trades = trades - 1;
           INSERT INTO fanout.limit_line
           SELECT 'api', id, 999, 1, 0, 0, NULL, NULL, now(), now() FROM fanout.process""",
    )
    assert ask.submit([0]).wait(30).succeeded == 1
