"""A calm limit that is far from its bounds gives permits in advance, and takes them back when that changes."""

import pytest

from fanout_core import RetryLater
from fanout_core.api import operating
from fanout_core.store.run import permits
from tests.sharing.watching import limit, wait_for_line
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


@pytest.fixture
def calling(app, start, gate):
    """Call it to have one item make calls until the gate opens. It returns once they have a room."""
    tasks = []

    def begin():
        calls = []

        @app.job("ask")
        def ask(item, ctx):
            while not gate.wait(0.002):
                with ctx.limit("api") as grant:
                    calls.append(bool(grant._permit.room))

        start()
        tasks.append(ask.submit([0]))
        wait_until(lambda: True in calls)

    yield begin
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize("bounds", [{}, {"concurrency": 1000, "rate": "1000000/second"}], ids=["none", "ample"])
def test_calls_share_statements_and_are_all_counted(app, url, start, monkeypatch, bounds):
    app.limit("api", **bounds)
    syncs, sync = [], permits.sync
    monkeypatch.setattr(permits, "sync", lambda *arguments: syncs.append(1) or sync(*arguments))

    @app.job("ask")
    def ask(item, ctx):
        for _ in range(2000):
            with ctx.limit("api", cost=2):
                pass

    start()
    assert ask.submit([0]).wait(30).succeeded == 1
    wait_until(lambda: query(url, "SELECT count(*) FROM fanout.limit_line") == [(0,)])
    assert len(syncs) < 200
    wait_until(lambda: query(url, "SELECT answered FROM fanout.limit_state") == [(2000,)])
    assert query(url, "SELECT grants, granted_cost FROM fanout.limit_state") == [(2000, 4000)]
    assert limit(app).spent == (4000 if bounds else 0)


def test_a_bound_that_an_operator_lowers_closes_the_room(app, url, calling):
    app.limit("api")
    calling()
    operating.set_limit(app, "api", concurrency=0)
    wait_for_line(app, running=0, waiting=1)
    wait_until(lambda: query(url, "SELECT spare FROM fanout.limit_line") == [(None,)])


def test_another_workers_hold_closes_the_room(app, calling):
    app.limit("api")
    calling()
    HandWorker(app).tell_limit("api", hold=600)
    wait_for_line(app, running=0, waiting=1)


def test_no_call_follows_a_hold_from_inside_the_room(app, start):
    app.limit("api")
    after = []

    @app.job("ask")
    def ask(item, ctx):
        with pytest.raises(RetryLater):
            while True:
                with ctx.limit("api") as grant:
                    if grant._permit.room:
                        raise RetryLater(600)
        with ctx.limit("api"):
            after.append(1)

    start()
    task = ask.submit([0])
    wait_until(lambda: limit(app).held == "throttled")
    wait_for_line(app, running=0, waiting=1)
    task.cancel()
    assert after == []


def test_a_room_keeps_no_permit_from_calls_that_wait_and_passes_no_bound(app, start, gate):
    app.queue("default", concurrency=None)
    app.limit("api", concurrency=12)
    app.limit("other")
    inside = []

    @app.job("ask")
    def ask(item, ctx):
        for _ in range(50 if item.data == 0 else 0):
            with ctx.limit("api"):
                pass
        with ctx.limit({"api": 1, "other": 1} if item.data % 2 else "api"):
            inside.append(1)
            gate.wait()

    start(threads=14)
    first = ask.submit([0])
    wait_until(lambda: inside)
    more = ask.submit(range(1, 14))
    wait_until(lambda: len(inside) >= 12)
    wait_for_line(app, running=12, waiting=2)
    assert len(inside) == 12
    gate.set()
    assert [status.succeeded for status in app.wait([first, more], 30)] == [1, 13]
