"""A provider's outage holds its limit, and costs time instead of items."""

import asyncio
import itertools
import time
from contextlib import suppress

import pytest

from fanout_core.api import operating
from fanout_core.model.errors import Held
from fanout_core.runtime.run.limit_block import LimitBlock
from tests.limits.provider import HttpError, Provider
from tests.sharing.watching import limit, outcome
from tests.support.llm import MockLLM, refusal
from tests.support.postgres import query
from tests.support.waiting import wait_until


class Spent(HttpError):
    def __init__(self):
        super().__init__(429)
        self.body = {"code": "insufficient_quota"}


def declare(app, provider, bad=(), **options):
    @app.job("ask", **{"backoff": 0.02, **options})
    def ask(item, ctx):
        with ctx.limit("api"):
            provider.call(item.data, HttpError(500) if item.data in bad else None)

    return ask


def held(url, key="api"):
    return bool(query(url, "SELECT 1 FROM fanout.limit_state WHERE limit_key = %s AND patient_until > now()", [key]))


@pytest.mark.slow
@pytest.mark.parametrize("headers", [{}, {"Retry_After": 0.1}], ids=["bare", "Retry-After"])
def test_an_outage_of_30_backoffs_fails_only_the_items_that_are_bad(app, start, headers):
    app.limit("api", concurrency=8)
    provider, bad = Provider(), {7, 300, 599}
    ask = declare(app, provider, bad)
    provider.down = HttpError(503, **headers)
    start()
    task = ask.submit(range(600))
    wait_until(lambda: len(provider.calls) > 20 and provider.calls[-1][0] - provider.calls[0][0] > 30 * 0.02)
    provider.down = None
    assert outcome(task.wait(60)) == ("completed", 597, 3, 0)
    assert {item.data for item in task.items("failed")} == bad
    assert len(provider.statuses(503)) <= 60


@pytest.mark.slow
def test_a_long_outage_spreads_its_probes_over_the_items(app, start):
    app.limit("api")
    provider = Provider()
    ask = declare(app, provider, backoff=0.001)
    provider.down = HttpError(500)
    start(threads=3)
    task = ask.submit(range(200))
    wait_until(lambda: len(provider.calls) > 80)
    provider.down = None
    assert outcome(task.wait(60)) == ("completed", 200, 0, 0)


@pytest.mark.slow
def test_one_probe_at_a_time_goes_through_across_workers(fleet):
    fleet.workers(2, FANOUT_APP="tests.sharing.app:app", CONCURRENCY=4)
    with MockLLM(key=None) as llm:
        llm.script.extend([refusal(503)] * 24)
        answer = llm.answer

        def slow_to_fail(*request):
            under_way.append(1)
            time.sleep(0.15)  # Longer than any gap between probes.
            overlaps.append(len(under_way))
            under_way.pop()
            return answer(*request)

        under_way, overlaps, llm.answer = [], [], slow_to_fail
        task = fleet.client.submit("caller", range(60), params={"url": llm.url})
        assert outcome(task.wait(90)) == ("completed", 60, 0, 0)
    assert overlaps[16:24] == [1] * 8
    assert max(overlaps[25:]) > 1


@pytest.mark.slow
@pytest.mark.parametrize("patience", [0, 0.5, 3600])
def test_a_task_whose_every_call_fails_ends_and_a_retry_recovers_it(app, url, start, patience):
    app.limit("api", patience=patience)
    provider, count = Provider(), 6 if patience > 1 else 300
    ask = declare(app, provider, retries=1)
    provider.down = HttpError(500)
    start()
    task = ask.submit(range(count))
    assert outcome(task.wait(30)) == ("completed", 0, count, 0)
    assert len(provider.calls) == 2 * count
    assert held(url) == (patience > 1)
    provider.down = None
    task.retry_failed()
    assert outcome(task.wait(30)) == ("completed", count, 0, 0)
    assert not held(url)


def test_timeouts_count_as_an_outage(app, url, start, gate):
    app.limit("api")

    @app.job("hangs", timeout=0.1, backoff=600)
    def hangs(item, ctx):
        with ctx.limit("api"):
            while not gate.is_set():
                time.sleep(0.01)

    start()
    hangs.submit(range(6))
    wait_until(lambda: held(url))


@pytest.mark.parametrize("pages", [4, 150])
def test_an_outage_is_seen_though_each_failed_call_cancels_the_calls_beside_it(app, url, start, pages):
    app.limit("api")

    @app.job("ask", backoff=600)
    async def ask(item, ctx):
        async def call(page):
            async with ctx.limit("api"):
                if page % 3 == 1:
                    await asyncio.sleep(0.05)
                    raise HttpError(503)
                await asyncio.Event().wait()

        await asyncio.gather(*map(call, range(pages)))

    start(threads=1)
    ask.submit(range(6))
    wait_until(lambda: held(url), timeout=10)


@pytest.mark.parametrize("late", [0, 0.5], ids=["at once", "the last calls fail late"])
def test_reopening_ends_the_hold_and_keeps_the_operators_values(app, url, start, late):
    app.limit("api")
    provider, numbers = Provider(), itertools.count()

    @app.job("ask", backoff=600)
    def ask(item, ctx):
        with ctx.limit("api"):
            if provider.down and late:
                time.sleep(0.05 if next(numbers) < 5 else late)
            provider.call(item.data)

    operating.set_limit(app, "api", concurrency=3)
    provider.down = HttpError(503)
    start(threads=8)
    task = ask.submit(range(40))
    # The process stops claiming once half of its threads wait, so calls that fail after that leave theirs idle.
    wait_until(lambda: held(url) and (api := limit(app)).running == 0 and api.waiting >= 4)
    assert held(url) and task.waiting().reason == "limit"
    provider.down = None
    operating.reopen_limit(app, "api")
    assert outcome(task.wait(30)) == ("completed", 40, 0, 0)
    assert query(url, "SELECT operator_concurrency FROM fanout.allowance WHERE name = 'api'") == [(3,)]


def test_a_status_in_pause_on_pauses_the_task_and_spends_nothing(app, start):
    app.limit("api", pause_on=(401, 402))
    provider = Provider()
    ask = declare(app, provider, retries=0)
    provider.down = HttpError(401)
    start()
    task = ask.submit(range(50))
    wait_until(lambda: task.status().state == "paused" and not list(task.items("processing")))
    assert task.status().error.startswith("a call in the limit api got HTTP 401")
    provider.down = None
    task.resume()
    assert outcome(task.wait(30)) == ("completed", 50, 0, 0)


def test_a_held_limit_leaves_room_for_the_queues_other_jobs(app, url, start):
    app.limit("api")
    provider = Provider()
    ask = declare(app, provider, backoff=0.05)
    other = app.job("other")(lambda item, ctx: None)
    provider.down = HttpError(503)
    start()
    ask.submit(range(1000))
    wait_until(lambda: held(url))
    assert other.submit(range(100)).wait(30).succeeded == 100
    assert held(url)


def test_each_group_has_its_own_outage(app, url, start):
    app.queue("default", concurrency=8, per_group=4)
    app.limit("api", per_group=True)
    providers = {"down": Provider(), "up": Provider()}
    providers["down"].down = HttpError(503)

    @app.job("ask", backoff=600)
    def ask(item, ctx):
        with ctx.limit("api"):
            providers[ctx.params["key"]].call(item.data)

    start()
    ask.submit(range(100), params={"key": "down"}, group="down")
    wait_until(lambda: held(url, "api/down"))
    assert ask.submit(range(100), params={"key": "up"}, group="up").wait(30).succeeded == 100
    assert len(providers["down"].calls) < 20


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("error", [HttpError(503), ConnectionRefusedError()], ids=["503", "refused connection"])
def test_a_small_task_outlasts_60_backoffs_and_spends_no_retry(app, url, start, count, error):
    app.limit("api")
    calls = []

    @app.job("ask", backoff=0.02, retries=1)
    def ask(item, ctx):
        with ctx.limit("api"):
            calls.append(time.monotonic())
            if len(calls) < 12 or calls[-1] - calls[0] < 60 * 0.02:
                raise error
        return ctx.attempt

    start()
    task = ask.submit(range(count))
    assert outcome(task.wait(30)) == ("completed", count, 0, 0)
    assert {item.result for item in task.items()} == {1}


def test_503s_spend_retries_once_the_patience_has_run_out(app, start):
    app.limit("api", patience=0.3)
    provider = Provider()
    provider.down = HttpError(503)
    ask = declare(app, provider, retries=1)
    start()
    assert outcome(ask.submit([0]).wait(30)) == ("completed", 0, 1, 0)
    assert len(provider.calls) >= 5 + 2


def test_three_items_that_always_get_a_500_fail(app, start):
    app.limit("api")
    provider = Provider()
    ask = declare(app, provider, bad={0, 1, 2})
    start()
    assert outcome(ask.submit(range(3)).wait(30)) == ("completed", 0, 3, 0)
    assert len(provider.calls) == 3 * 4


def test_an_item_that_gets_a_503_while_other_calls_succeed_is_blamed(app, start):
    app.limit("api")
    provider = Provider()

    @app.job("ask", backoff=0.2, retries=1)
    def ask(item, ctx):
        for error in (None, HttpError(503)):
            with ctx.limit("api"):
                provider.call(item.data, error)

    start()
    assert outcome(ask.submit([0]).wait(30)) == ("completed", 0, 1, 0)
    assert len(provider.statuses(503)) == 1 + 2


def test_a_run_that_tries_again_in_place_waits_for_each_probe_and_is_not_blamed(app, url, start):
    app.limit("api")
    starts, verdicts = [], []

    @app.job("ask", backoff=0.4, retries=0)
    def ask(item, ctx):
        while True:
            block = ctx.limit("api")
            with suppress(HttpError), block:
                starts.append(time.monotonic())
                if len(starts) <= 8:
                    raise HttpError(503)
                return
            verdicts.append(block.blameless)

    start()
    assert ask.submit([0]).wait(30).succeeded == 1
    assert verdicts == [True] * 8
    assert min(later - at for at, later in itertools.pairwise(starts)) > 0.03


@pytest.mark.parametrize(("error", "failures"), [(HttpError(503), 5), (Spent(), 1)], ids=["down", "spent"])
def test_a_call_that_will_not_wait_for_an_outage_goes_elsewhere_until_a_probe_succeeds(app, start, error, failures):
    app.limit("first")
    seen = []

    @app.job("ask", backoff=5)
    def ask(item, ctx):
        while "answered" not in seen:
            try:
                with LimitBlock(ctx._run, {"first": 1}, unless_held=True):
                    if "held" not in seen:
                        seen.append("failed")
                        raise error
                    seen.append("answered")
            except Held:
                seen.append("held")
                time.sleep(0.01)
            except HttpError:
                pass

    start()
    assert ask.submit([0]).wait(30).succeeded == 1
    assert failures <= seen.index("held") <= failures + 1  # The first probe may be due by the time that it asks.
