"""Whatever a provider does with a batch, each item fares as its own call would have, and nothing is paid twice."""

import json
from collections import Counter
from itertools import count

import httpx2
import pytest

from fanout_core.providers.economy import collector
from fanout_core.providers.economy.kinds import PROTOCOLS
from fanout_core.providers.economy.protocol import Protocol
from fanout_core.supervisor.inline import inline_worker
from tests.economy.app import QUICK, SHOWS_WITHIN
from tests.economy.conftest import both, calls_out, prompts, run
from tests.support.batch_vendor import HANG_UP
from tests.support.postgres import query, tables_with
from tests.support.results import results
from tests.support.vendor import KEY, MODEL, PRICE, PRICES, prompt_in, refusal
from tests.support.waiting import wait_until


def is_order(method, path):
    return method == "POST" and path.endswith("/batches")


@both
def test_only_the_lines_that_failed_expired_or_are_missing_are_sent_again(app, shop, ask):
    tries = Counter()

    def fate(body):
        tries[prompt := prompt_in(body)[2:]] += 1
        return (
            prompt
            if (prompt, tries[prompt] <= 4) == ("expired", True) or (prompt, tries[prompt]) == ("missing", 1)
            else None
        )

    errors = {"Q:400": 400, "Q:500": 500}
    shop.fate = fate
    shop.vendor.instead = lambda asked: (
        refusal(errors[asked.prompt], "no good")
        if asked.prompt in errors
        else refusal(500)
        if asked.prompt == "Q:once" and tries["once"] == 1
        else None
    )
    job = app.job("work", retries=1, **QUICK)(lambda item, ctx: ask(item.data))
    task = run(job, ["fine", "expired", "missing", "once", "400", "500"])
    assert tries == {"fine": 1, "expired": 5, "missing": 2, "once": 2, "400": 1, "500": 6}
    assert [(item.result, item.attempts) for item in task.items()] == [
        *((name, 1) for name in ("fine", "expired", "missing", "once")),
        (None, 1),
        (None, 2),
    ]
    assert task.item("4").error.startswith("BadRequestError")
    assert "HTTP 500: no good" in task.item("5").error
    assert [(call.status, call.discarded) for call in task.item("4").calls] == [(400, True)]
    assert (task.status().spent["usd"], shop.leftovers) == (4 * PRICE / 2, [])

    errors.clear()
    task.retry_failed()
    assert task.run(progress=False).status().succeeded == 6


def test_a_refusal_that_the_handler_catches_is_not_ordered_again(app, shop, ask):
    shop.vendor.instead = lambda asked: refusal(400, "too long") if asked.prompt == "Q:long" else None

    @app.job("work", retries=0, **QUICK)
    def work(item, ctx):
        try:
            return ask("long")
        except Exception:
            return ask(ask("short") + "er")

    assert (results(run(work, [1])), shop.sizes) == (["shorter"], [1, 1, 1])


@both
def test_a_line_that_spoils_its_whole_batch_fails_alone(shop, work):
    shop.invalid = lambda body: prompt_in(body) == "Q:2" and "invalid_request"
    task = run(work, range(4))
    assert (results(task), prompts(shop), shop.leftovers) == (["0", "1", None, "3"], ["0", "1", "3"], [])
    assert task.item("2").error.startswith("BadRequestError")


@pytest.mark.slow
@both
def test_a_batch_that_finds_the_queue_full_is_sent_again_smaller_and_costs_no_retry(shop, work):
    shop.queue = 5
    task = run(work, range(10, 26))
    assert results(task) == prompts(shop) == [str(n) for n in range(10, 26)]
    assert ({item.attempts for item in task.items()}, shop.plain, shop.leftovers) == ({1}, [], [])


@pytest.mark.slow
@both
@pytest.mark.parametrize("limit", ["most_weight", "most_bytes"])
def test_more_than_a_batch_may_hold_and_two_models_take_several(app, shop, asker, protocol, monkeypatch, limit):
    most = {"most_weight": 4, "most_bytes": 45_000}[limit]
    for each in PROTOCOLS.values():
        monkeypatch.setattr(each, limit, most)
    setattr(shop, limit.replace("weight", "requests"), {protocol: most})
    ask = asker(prices=PRICES | {"other": PRICES[MODEL]})
    job = app.job("work", retries=0, **QUICK)(
        lambda item, ctx: len(ask(f"{item.data:é<5000}", model=MODEL if item.data < 10 else "other"))
    )
    assert (results(run(job, range(12))), sorted(shop.sizes)) == ([5000] * 12, [2, 2, 4, 4])


@pytest.mark.slow
@both
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("trouble", [HANG_UP, refusal(500)], ids=["hang_up", "500"])
def test_an_order_with_no_clear_reply_is_looked_for_before_it_is_made_again(shop, work, when, trouble):
    orders = count()
    setattr(shop, when, lambda method, path: trouble if is_order(method, path) and not next(orders) else None)
    assert (results(run(work, range(3))), shop.sizes, shop.leftovers) == (["0", "1", "2"], [3], [])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["anthropic"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_orders_that_were_cut_off_are_told_apart_from_each_other_and_from_strangers(app, shop, ask, when):
    from anthropic import Anthropic

    orders, looks, strangers = count(), count(), []

    def trouble(method, path):
        if is_order(method, path) and not (strangers and strangers[-1] is None) and next(orders) < 2:
            strangers.append(None)
            params = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Q:stranger"}]}
            batches = Anthropic(base_url=shop.url, api_key=KEY).messages.batches
            strangers[-1] = batches.create(requests=[{"custom_id": "a-b", "params": params}]).id
            return HANG_UP
        return None

    setattr(shop, when, trouble)
    shop.held = lambda batch: next(looks) < 40
    job = app.job("work", retries=0, **QUICK)(
        lambda item, ctx: ask(item.data, extra_headers={"anthropic-beta": item.data})
    )
    assert results(run(job, ["a", "b"])) == ["a", "b"]
    assert (prompts(shop), shop.leftovers) == (["a", "b", "stranger", "stranger"], strangers)


@both
def test_an_outage_at_every_stage_is_waited_out(shop, work):
    requests = count()
    shop.before = lambda method, path: refusal(503) if next(requests) in (0, 3, 6, 8, 11, 14) else None
    assert (results(run(work, range(3))), shop.sizes, shop.leftovers) == (["0", "1", "2"], [3], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "trouble", "reason"),
    [
        ({"url": None}, None, "needs a `url` and an `api_key`"),
        ({"api_key": None}, None, "needs a `url` and an `api_key`"),
        ({"api_key": "wrong-0123456789"}, None, "HTTP 401: Incorrect API key"),
        ({"api_key": lambda: {}["KEY"]}, None, "`api_key` raised KeyError"),
        ({}, "no_api", "HTTP 404"),
        ({}, "model", "model_not_found"),
        ({}, "credit", "HTTP 402"),
        ({}, "credential", "a tool's credential"),
        ({}, "endpoint", "no batch API for /v1/completions"),
        ({}, "listing", "in a listing"),
    ],
)
def test_a_call_that_cannot_be_ordered_pauses_its_task_and_pays_full_price_only_if_asked(
    app, shop, asker, options, trouble, reason
):
    ask = asker(**options)
    shop.before = lambda method, path: refusal(404) if trouble == "no_api" and "files" in path else None
    shop.invalid = lambda body: trouble == "model" and "model_not_found"
    shop.vendor.instead = lambda asked: refusal(402) if trouble == "credit" and not shop.plain else None

    @app.job("work", retries=0, **QUICK)
    def work(item, ctx):
        if trouble == "endpoint":
            return ask.client.post("/completions", body={"model": MODEL, "prompt": "Q:1"}, cast_to=object) and "1"
        return ask(
            1,
            **({"tools": [{"type": "mcp", "name": "a", "authorization": "secret"}]} if trouble == "credential" else {}),
        )

    work.items(lambda params: [ask(1)])
    task = run(work, None if trouble == "listing" else [1])
    status = task.status()
    assert (status.state, status.spent, shop.plain, shop.vendor.answered) == ("paused", {}, [], [])
    assert reason in status.error
    shop.vendor.instead = lambda asked: '{"prompt": "Q:1"}'
    task.resume(economy=False)
    assert (results(task.run(progress=False)), shop.leftovers) == (["1"], [])
    assert shop.plain


def test_an_old_batch_is_given_up_only_when_it_has_long_been_out_of_reach(app, url, shop, work, monkeypatch):
    def three_days_later(items):
        shop.held = lambda batch: True
        with inline_worker(app):
            task = work.submit(items, economy=86400)
            wait_until(lambda: calls_out(task) == len(items))
        query(url, "UPDATE fanout.provider_order SET created_at = created_at - interval '3 days'")
        query(url, "UPDATE fanout.task SET full_price_at = full_price_at - interval '3 days'")
        shop.held, shop.done_by_cancel = lambda batch: False, len(items)
        return task

    task, requests = three_days_later(["a", "b"]), count()
    shop.before = lambda method, path: refusal(503) if next(requests) < 2 else None
    assert (results(task.run(progress=False)), shop.plain, shop.leftovers) == (["a", "b"], [], [])

    task = three_days_later(["c"])
    monkeypatch.setattr(collector, "_OUT_OF_REACH", 2)
    shop.before = lambda method, path: refusal(503) if "batches" in path else None
    assert (results(task.run(progress=False)), len(shop.plain)) == (["c"], 1)


def test_a_refusal_holds_for_all_that_share_the_request(app, shop, asker):
    ask = asker(cache=3600)
    shop.vendor.instead = lambda asked: refusal(400, "too long")
    task = run(app.job("work", retries=0, **QUICK)(lambda item, ctx: ask("same")), range(4))
    assert ([item.error.split(":")[0] for item in task.items()], shop.sizes) == (["BadRequestError"] * 4, [1])


@both
def test_a_key_that_no_header_can_hold_is_not_stored(app, url, shop, asker):
    ask = asker(api_key=lambda: "sk-hidden-0123\n456789")
    with inline_worker(app):
        task = app.job("work", **QUICK)(lambda item, ctx: ask(1)).submit([1], economy=True)
        wait_until(
            lambda: (
                task.status().state == "paused"
                or query(url, "SELECT 1 FROM fanout.queue WHERE message ->> 'trouble' > ''")
            )
        )
    assert (tables_with(url, "sk-hidden"), task.status().state) == (set(), "paused")


@both
def test_text_that_postgres_cannot_hold_goes_there_and_back(app, shop, ask):
    text = "a\0b\u2028c\\u0000\"'\U0001f600"
    shop.vendor.instead = lambda asked: json.dumps({"prompt": asked.prompt}, ensure_ascii=False)
    assert results(run(app.job("work", retries=0, **QUICK)(lambda item, ctx: ask(text) == text), [1])) == [True]


@pytest.mark.parametrize("protocol", ["anthropic"])
def test_a_strangers_batch_that_is_deleted_during_the_search_is_passed_over(shop, work):
    from anthropic import Anthropic

    orders = count()

    def trouble(method, path):
        if is_order(method, path) and not next(orders):
            params = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Q:stranger"}]}
            batches = Anthropic(base_url=shop.url, api_key=KEY).messages.batches
            batches.create(requests=[{"custom_id": "a-b", "params": params}])
            return HANG_UP
        return refusal(404) if path.endswith("msgbatch_2/results") else None

    shop.after = trouble
    assert (results(run(work, ["a"])), prompts(shop)) == (["a"], ["a", "stranger"])


@both
def test_a_key_may_end_in_a_newline(app, asker):
    ask = asker(api_key=lambda: f"{KEY}\n")
    assert results(run(app.job("work", **QUICK)(lambda item, ctx: ask(1)), [1])) == ["1"]


def test_a_batch_that_is_slow_to_show_is_not_ordered_again_however_short_the_backoff(shop, work, monkeypatch):
    monkeypatch.setattr(Protocol, "shows_within", SHOWS_WITHIN)
    orders, searches = count(), count()
    shop.after = lambda method, path: (
        (None if next(orders) else HANG_UP)
        if is_order(method, path)
        else httpx2.Response(200, json={"data": []})
        if path.endswith("/batches") and next(searches) < 6
        else None
    )
    assert (results(run(work, ["a"])), shop.sizes, shop.leftovers) == (["a"], [1], [])
