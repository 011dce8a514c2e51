"""Calls keep to their provider's limits and their task's budget, and wait out the provider's trouble."""

import asyncio
import threading
from contextlib import closing
from decimal import Decimal
from itertools import count

import pytest

from fanout_core import InvalidInput
from fanout_core.model.response import HttpError
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing import ItemRun, call_handler
from tests.calls.conftest import run
from tests.support.postgres import query, tables_with
from tests.support.vendor import KEY, MODEL, PRICE, PRICES, TOKENS, Vendor, refusal
from tests.support.waiting import wait_until


def test_a_calls_estimate_of_its_tokens_is_corrected(app, asker):
    ask = asker(tokens="60000/minute")
    used = call_handler(app.job("work")(lambda item, ctx: ask(1))).limits
    assert [(use.name, use.cost) for use in used] == [("llm", 1), ("llm_tokens", TOKENS)]


def test_calls_keep_to_the_concurrency(app, vendor, asker):
    ask, pair = asker(concurrency=2, tokens="60000000/minute"), threading.Barrier(2)
    vendor.instead = lambda asked: {"n": pair.wait(30)}
    task = run(app.job("work")(lambda item, ctx: ask(item.data)), range(12))
    assert (task.status().succeeded, vendor.most_at_once) == (12, 2)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [429, 503, 529])
def test_throttling_and_outages_cost_no_retry_even_with_none_to_spend(app, vendor, ask, trouble):
    requests, runs = count(), []
    vendor.instead = lambda asked: refusal(trouble, retry_after_ms="1") if next(requests) < 12 else None
    task = run(app.job("work", retries=0, backoff=0.001)(lambda item, ctx: runs.append(1) or ask(item.data)), range(3))
    assert (task.status().succeeded, len(runs), len(vendor.asked)) == (3, 3, 15)
    assert {asked.headers["x-stainless-retry-count"] for asked in vendor.asked} == {"0"}


def test_an_item_that_always_gets_a_500_fails_alone(app, vendor, ask):
    vendor.instead = lambda asked: refusal(500, "it broke") if asked.prompt == "Q:0" else None
    task = run(app.job("work", retries=1, backoff=0.001)(lambda item, ctx: ask(item.data)), range(5))
    assert (task.status().succeeded, task.item("0").attempts) == (4, 2)
    assert "HTTP 500: it broke" in task.item("0").error
    assert "test_limits_and_budgets.py" in task.item("0").history[0].traceback


def test_a_refusal_for_good_reaches_the_handler_as_the_sdks_own_error_and_is_on_record(app, vendor, ask):
    vendor.instead = lambda asked: refusal(400, "too long")
    item = run(app.job("work")(lambda item, ctx: ask(1)), [1]).item("0")
    assert (item.attempts, len(vendor.asked), item.error.partition(":")[0]) == (1, 1, "BadRequestError")
    assert [(call.status, call.discarded, call.response["error"]["message"]) for call in item.calls] == [
        (400, True, "too long")
    ]


@pytest.mark.parametrize("status", [401, 402])
def test_a_refused_key_pauses_the_task_even_if_the_handler_catches_everything(app, vendor, ask, status):
    vendor.instead = lambda asked: refusal(status, f"Incorrect API key provided: {KEY}")

    @app.job("work")
    def work(item, ctx):
        try:
            return ask(item.data)
        except BaseException:
            return "no answer"

    task = run(work, range(3))
    assert (task.status().state, task.status().settled) == ("paused", 0)
    assert f"HTTP {status}" in task.status().error and KEY not in task.status().error
    vendor.instead = lambda asked: None
    task.resume()
    assert {type(item.result) for item in task.run(progress=False).items()} == {int}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "one"), [("usd", PRICE), ("tokens", TOKENS)])
@pytest.mark.parametrize("way", ["in a row", "side by side", "in subtasks"])
def test_a_budget_holds_for_each_call_inside_one_item(app, url, vendor, ask, way, name, one):
    part = app.job("part")(lambda item, ctx: [ask(f"{item.data} {number:02}") for number in range(30)])

    @app.job("loops")
    async def loops(item, ctx):
        if way == "in subtasks":
            return (await ctx.amap("parts", part, range(2))).status().succeeded * 30
        asking = (ask.atext(f"{number:03}") for number in range(60))
        return len(await asyncio.gather(*asking) if way == "side by side" else [await each for each in asking])

    task = run(loops, [1], budget={name: 20 * one})
    assert (task.status().paused_by, len(vendor.asked), task.status().spent) == ("budget", 20, vendor.bill)
    task.resume({name: 100 * one})
    assert (task.run(progress=False).item("0").result, len(vendor.asked)) == (60, 60)
    assert query(url, "SELECT * FROM fanout.reservation") == []


def test_a_model_with_no_price_is_never_free(app, vendor, ask):
    job = app.job("work")(lambda item, ctx: ask.text(item.data, "unheard-of"))
    held = run(job, range(3), budget={"usd": 5})
    assert (held.status().state, vendor.asked) == ("paused", [])
    assert "`prices`" in held.status().error and "unheard-of" in held.status().error
    held.cancel()
    task = run(job, range(3), budget={"tokens": 10**6})
    assert task.status().spent == {"tokens": 3 * TOKENS, "unpriced_calls": 3}
    assert [call.usd for call in task.calls()] == [None] * 3


def test_a_listed_model_has_its_public_price(app, vendor, ask):
    task = run(app.job("work")(lambda item, ctx: ask.text(1, "gpt-4.1-mini-2025-04-14")), [1])
    assert task.status().spent["usd"] == (600 * Decimal("0.4") + 400 * Decimal("0.1") + 200 * Decimal("1.6")) / 10**6


@pytest.mark.parametrize(
    "trouble",
    [(429, "You exceeded your current quota", "insufficient_quota"), (402,), (503,), (500,)],
    ids=lambda trouble: trouble[0],
)
def test_a_fallback_takes_the_calls_and_gives_them_back_and_never_sees_the_first_key(app, url, vendor, asker, trouble):
    with closing(Vendor()) as second:
        prices, key = {"other": PRICES[MODEL]}, "second-0123456789"
        spare = app.provider("spare", url=f"{second.url}/openai/v1", api_key=lambda: key, model="other", prices=prices)
        ask = asker(fallback=spare)
        job = app.job("work", retries=0, backoff=0.02)(lambda item, ctx: ask(item.data))
        vendor.instead = lambda asked: refusal(*trouble)
        with inline_worker(app):
            during = job.submit(range(40))
            assert (during.wait(60).succeeded, during.status().spent) == (40, second.bill)
            assert {(call.provider, call.model) for call in during.calls()} == {("spare", "other")}

            def providers():
                task = job.submit(range(5))
                task.wait(60)
                return {call.provider for call in task.calls()}

            vendor.instead = lambda asked: None
            wait_until(lambda: providers() == {"llm"})
    assert {(asked.path, asked.headers["authorization"]) for asked in second.asked} == {
        ("/openai/v1/chat/completions", f"Bearer {key}")
    }
    assert not any(KEY in str(asked.headers) for asked in second.asked)
    assert tables_with(url, key) == tables_with(url, KEY) == set()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prices": {"m": {"input": 1}}}, "prices must look like"),
        ({"prices": {"m": {"input": -1, "output": 1}}}, "must be a number"),
        ({"tokens": 1000}, "rate"),
        ({"url": "localhost:8000"}, "http://"),
        ({"fallback": "spare"}, "what app.provider returns"),
        ({"api_key": 5}, "api_key"),
    ],
)
def test_a_bad_declaration_names_its_cause(app, options, words):
    with pytest.raises(InvalidInput, match=words):
        app.provider("llm", **options)


def test_a_fallback_needs_an_address_or_a_key_of_its_own(app):
    with pytest.raises(InvalidInput, match="never gets the first key"):
        app.provider("llm", fallback=app.provider("spare"))


def test_a_first_call_takes_no_tokens_for_output_and_a_server_error_gives_its_tokens_back(app, vendor, asker):
    ask, troubles = asker(tokens="60000/minute"), [refusal(429), refusal(500, "it broke")]
    vendor.instead = lambda asked: troubles.pop(0)
    job, costs = app.job("work")(lambda item, ctx: ask(1)), []
    for _ in range(2):
        item = ItemRun(job, 1)
        with pytest.raises(HttpError):
            item.call()
        costs += [use.cost for use in item.limits if use.name == "llm_tokens"]
    assert 0 < costs[0] < 100 and costs[1:] == [0]
