"""429s cost no item, and a limit finds the pace that its provider allows."""

import pytest

from fanout_core.api import operating
from fanout_core.model.parsing import Rate
from fanout_core.runtime.limits.lesson import learn
from fanout_core.runtime.limits.report import End, Mark
from fanout_core.runtime.run import outcome as outcomes
from fanout_core.store.run import permits
from tests.limits.provider import HttpError, Provider
from tests.sharing.watching import limit, outcome
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

GAP = """SELECT date_part('epoch', fanout.next_turn(a, p) - granted_at)
         FROM fanout.limit_state p, fanout.allowance a WHERE kind = 'limit'"""


def declare(app, provider, **options):
    @app.job("ask", **{"backoff": 0.02, **options})
    def ask(item, ctx):
        with ctx.limit("api", cost=item.data or 1):
            provider.call(item.key)
        return ctx.attempt

    return ask


@pytest.mark.slow
@pytest.mark.parametrize("header", [True, False], ids=["retry-after-ms", "no header"])
def test_with_no_rate_declared_no_item_fails_or_spends_a_retry(app, url, start, header):
    app.limit("api")
    provider = Provider(rate=30, header=header)
    ask = declare(app, provider, retries=1)
    start()
    task = ask.submit([None] * 100)
    assert outcome(task.wait(90)) == ("completed", 100, 0, 0)
    assert {item.result for item in task.items()} == {1}
    assert 0 < len(provider.statuses(429)) < 50
    assert query(url, "SELECT found_rate < 120 FROM fanout.limit_state") == [(True,)]


@pytest.mark.parametrize(("retries", "calls"), [(0, 1), (2, 4 + 3)])
def test_429s_count_as_errors_in_the_end_and_at_once_with_no_retries(app, start, monkeypatch, retries, calls):
    monkeypatch.setattr(outcomes, "MAX_DEFERRALS", 4)
    app.limit("api")
    provider = Provider()
    provider.down = HttpError(429, retry_after_ms=1)
    ask = declare(app, provider, retries=retries, backoff=0.001)
    start()
    assert outcome(ask.submit([None]).wait(30)) == ("completed", 0, 1, 0)
    assert len(provider.calls) == calls


def test_a_rate_that_an_operator_lowers_below_the_costs_fails_no_item(app, url, start):
    app.limit("api", rate="200000/minute")
    ask = declare(app, Provider())
    operating.set_limit(app, "api", rate="3000/0.1s")
    start()
    task = ask.submit([4000] * 6)
    assert outcome(task.wait(30)) == ("completed", 6, 0, 0)
    assert limit(app).spent == 24000


def by_hand(app):
    app.queue("default", concurrency=None)
    app.job("ask")(lambda item, ctx: None)
    worker = HandWorker(app)
    app.submit("ask", [0])
    return worker, *worker.settle_and_claim(free_threads=1)


def test_a_pace_that_was_found_with_light_calls_lets_a_heavy_one_delay_the_next_by_a_minute(app, url):
    app.limit("api")
    worker, run = by_hand(app)
    worker.ask_limit("api")
    query(url, "UPDATE fanout.limit_state SET found_rate = 1")
    assert worker.ask_limit("api", run, run, cost=50_000) == 1
    assert query(url, GAP) == [(pytest.approx(60),)]


@pytest.mark.parametrize(
    ("text", "gap"), [("1.9/second", 1.06 / 1.9), ("0.7/second", 1.06 / 0.7), ("0.5/minute", 120.5)]
)
def test_a_fractional_rate_runs_and_shows_as_written(app, url, text, gap):
    app.limit("api", rate=text)
    worker, run = by_hand(app)
    assert str(Rate(limit(app).rate, limit(app).period)) == text
    for _ in range(4):
        assert worker.ask_limit("api", run, run) == 1
        assert query(url, GAP) == [(pytest.approx(gap),)]
        for table, column in (("limit_state", "granted_at"), ("limit_window", "at")):
            query(url, f"UPDATE fanout.{table} SET {column} = {column} - fanout.seconds(%s)", [gap])


def test_workers_learn_from_each_others_refusals_and_each_report_counts_once(app, url):
    app.limit("api")
    first, run = by_hand(app)
    second = HandWorker(app)
    assert first.ask_limit("api", *[run] * 9) == 9

    def lesson(worker, *numbers):
        ends = [End("refused", Mark(number, number)) for number in numbers]
        return learn(worker.sync_limits({"api": permits.News(ends=ends)})[1]["api"].unread)

    early, late = lesson(first, 1, 2), lesson(second, 3, 4)
    assert (early.pace.refusals.calls, late.pace.refusals.calls) == (2, 4)
    for worker, each in ((first, early), (second, late)):
        worker.sync_limits({"api": permits.News(lesson=each.to_store)})
    assert (lesson(first).pace.refusals.calls, limit(app).found_rate) == (4, None)
    second.tell_limit("api", ends=[End("refused", Mark(5, 5))])
    assert limit(app).found_rate == 8
