"""A provider's outage holds its limit, and costs time instead of items."""

import asyncio
import itertools
import time

import pytest

from fanout_core.api import operating
from tests.providers.provider import HttpError, Provider
from tests.sharing.watching import limit, outcome
from tests.support.by_hand import HandWorker
from tests.support.llm import MockLLM, refusal
from tests.support.postgres import query
from tests.support.waiting import wait_until


def declare(app, provider, bad=(), **options):
    @app.job("ask", **{"backoff": 0.02, **options})
    def ask(item, ctx):
        with ctx.limit("api"):
            provider.call(item.data, HttpError(500) if item.data in bad else None)

    return ask


def held(url, key="api"):
    return bool(query(url, "SELECT 1 FROM fanout.pace WHERE limit_name = %s AND patient_until > now()", [key]))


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
    provider.down = HttpError(503)
    start(threads=3)
    task = ask.submit(range(200))
    wait_until(lambda: len(provider.calls) > 80)
    provider.down = None
    assert outcome(task.wait(60)) == ("completed", 200, 0, 0)


def test_gaps_grow_by_a_tenth_while_the_probes_go_to_items_that_have_not_failed(app, url, start):
    app.limit("api")
    provider = Provider()
    ask = declare(app, provider, backoff=0.2)
    provider.down = HttpError(503)
    start()
    ask.submit(range(200))
    backoffs = "SELECT round((probe_gap / 0.2)::numeric, 3)::float8 FROM fanout.pace WHERE probe_gap > 0"
    seen = set()
    wait_until(
        lambda: seen.update(gap for (gap,) in query(url, backoffs)) or {round(1.1 * gap, 3) for gap in seen} & seen
    )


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
    provider.down = HttpError(503)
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


def test_slow_probes_use_up_the_patience_and_an_outage_that_nobody_waited_for_does_not(app, url):
    app.limit("api")
    job = app.job("ask")(lambda item, ctx: None)
    worker = HandWorker(app)
    job.submit(range(5))
    runs = worker.settle_and_claim(free_threads=5)
    worker.ask_limit("api", *runs)
    failed = [(number, run.message_id) for number, run in enumerate(runs, 1)]
    worker.ask_limit("api", failed=failed, backoff=0, patience=3600)
    an_hour_passes = """UPDATE fanout.pace SET granted_at = granted_at - interval '1 h',
        probe_at = probe_at - interval '1 h', patient_until = patient_until - interval '1 h'"""
    query(url, an_hour_passes)
    assert worker.ask_limit("api", *runs) == 1
    query(url, an_hour_passes)
    assert worker.ask_limit("api", *runs[1:], in_use=1, probing=1) == 4


def test_a_released_workers_calls_between_the_failures_hide_no_outage(app, url):
    app.limit("api")
    job = app.job("ask")(lambda item, ctx: None)
    new, old = HandWorker(app), HandWorker(app)
    job.submit(range(5))
    for trade, run in enumerate(new.settle_and_claim(free_threads=5), 1):
        query(
            url,
            "SELECT fanout.trade_slots('api', %s, %s, '{1}', %s::uuid[], %s::bigint[], '{1}', '{f}', NULL)",
            [old.owner.process, trade, [run.message_id], [run.token]],
        )
        new.ask_limit("api", run)
        [(number,)] = query(url, "SELECT grants FROM fanout.pace")
        new.ask_limit("api", failed=[(number, run.message_id)], backoff=10, patience=3600)
    assert held(url)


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
    failures, provider.down = len(provider.calls), None
    operating.reopen_limit(app, "api")
    wait_until(lambda: task.status().succeeded == 40 - failures)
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


@pytest.mark.parametrize(
    ("failed", "items", "answered", "is_outage"),
    [
        ([1, 2, 3, 4, 5], "abcab", None, True),
        ([1, 2, 3, 4, 5, 6], "ababab", None, False),
        ([1, 2, 3, 4], "abcd", None, False),
        ([1, 3, 5, 7, 9, 11], "abcdef", None, False),
        ([1, 2, 3, 4, 5], "abcde", 6, False),
        ([7, 8, 9, 10, 11], "abcde", 6, True),
    ],
    ids=["three items", "two items", "four calls", "scattered among slow calls", "before an answer", "after an answer"],
)
def test_what_counts_as_an_outage(app, url, failed, items, answered, is_outage):
    app.queue("default", concurrency=None)
    app.limit("api")
    job = app.job("ask")(lambda item, ctx: None)
    worker = HandWorker(app)
    job.submit(range(12))
    runs = worker.settle_and_claim(free_threads=12)
    assert worker.ask_limit("api", *runs) == 12
    failures = [(number, runs["abcdef".index(item)].message_id) for number, item in zip(failed, items, strict=True)]
    worker.ask_limit("api", failed=failures, answered=answered, answers=1, backoff=10, patience=3600, error="503")
    assert worker.ask_limit("api", *runs) == (0 if is_outage else 12)
    if not is_outage:
        return

    gaps = []
    for number in range(13, 18):
        gaps.append(round(query(url, "SELECT date_part('epoch', probe_at - now()) FROM fanout.pace")[0][0], -1))
        query(url, "UPDATE fanout.pace SET probe_at = now()")
        assert worker.ask_limit("api", *runs) == 1
        assert worker.ask_limit("api", *runs, in_use=1, probing=1) == 0
        worker.ask_limit("api", failed=[(number, runs[0].message_id)], probe_failed=True, backoff=10, patience=3600)
    assert gaps == [10, 20, 40, 60, 60]
    # A call that began before the outage proves nothing.
    assert worker.ask_limit("api", *runs, answered=failed[-1], answers=1) == 0
    assert worker.ask_limit("api", *runs, answered=17, answers=1) == 12
