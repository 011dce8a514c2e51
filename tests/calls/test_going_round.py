"""What is asked again and again ends, and sees what has changed."""

import asyncio
import json
import threading
from contextlib import closing
from decimal import Decimal
from functools import reduce
from itertools import count
from operator import getitem
from types import SimpleNamespace

import httpx2
import pytest

from fanout_core.providers import answers
from fanout_core.runtime.broker.step_client import StepClient
from fanout_core.testing.answers import respond
from tests.calls.conftest import run
from tests.support.postgres import tables_with
from tests.support.vendor import MODEL, Vendor, refusal


@pytest.mark.parametrize("own", [None, 0], ids=["the job's", "its own"])
def test_a_loop_of_calls_that_never_ends_fails_by_its_timeout_and_its_retries(app, vendor, own):
    client, runs = app.provider("agent").async_client(base_url=vendor.url), []

    @app.job("endless", timeout=60 if own == 0 else 0.5, retries=1, backoff=0)
    async def endless(item, ctx):
        runs.append(1)
        for turn in range(len(runs)):
            await client.post("/turns", json=turn)
        if len(runs) < 5:
            await asyncio.wait_for(asyncio.Event().wait(), own)

    assert (run(endless, [1]).item("0").state, len(runs)) == ("failed", 2)


def test_an_item_whose_prompt_differs_on_every_run_has_no_more_free_retries_than_its_other_calls_earn(app, vendor, ask):
    prompts = count()
    job = app.job("bug", backoff=0)(lambda item, ctx: [ask("fixed"), ask(next(prompts))][2])
    assert (run(job, [1]).item("0").state, next(prompts)) == ("failed", 5)


def test_a_loop_of_calls_that_gets_further_and_fails_each_time_runs_out_of_free_retries(app, vendor, monkeypatch):
    monkeypatch.setattr(answers, "MAX_FREE_RETRIES", 5)
    client, runs = app.provider("agent").client(base_url=vendor.url), []

    @app.job("endless", retries=1, backoff=0)
    def endless(item, ctx):
        runs.append(1)
        for turn in range(len(runs)):
            client.post("/turns", json=turn)
        if len(runs) < 20:
            raise ConnectionError

    assert (run(endless, [1]).item("0").state, len(runs)) == ("failed", 2 + 5)


def test_calls_side_by_side_all_know_which_answers_were_discarded(app):
    """Or one of them would take the same bad answer again, from the cache or from an earlier task."""
    claim, seen = SimpleNamespace(task_id=1, position=0, token=1, earlier_steps=None), []
    client = StepClient(app.backend.db)
    for name in "ab":
        client.load(claim, name, None).add_done_callback(lambda _: seen.append(claim.earlier_steps))
    client.close()
    client.run()
    assert seen == [{}, {}]


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
def test_a_run_that_gave_up_polling_does_not_replay_its_polls(app, vendor, error):
    client, polls = app.provider("parser").client(base_url=vendor.url), count(1)
    begun = {"id": "new", "done": False}
    vendor.instead = lambda asked: {"done": next(polls) > 10} if "/jobs" in asked.path else begun

    @app.job("parse", retries=1, backoff=0)
    def parse(item, ctx):
        client.get("/start")
        for _ in range(3):
            if {client.get(f"/jobs/{job}").json()["done"] for job in "ab"} == {True}:
                return
        raise error

    assert run(parse, [1]).status().succeeded == 1
    assert [asked.path for asked in vendor.asked] == ["/start", *["/jobs/a", "/jobs/b"] * 6]


def test_a_providers_own_error_discards_no_earlier_answer(app, vendor, ask):
    errors = [httpx2.Response(200, json={"error": {"message": "it went wrong"}})]
    vendor.instead = lambda asked: errors.pop() if errors and asked.prompt == "Q:second" else None
    client = ask.provider.client(base_url=vendor.url)
    errors *= 3

    @app.job("two", backoff=0)
    def two(item, ctx):
        return [client.post("/v1/chat/completions", json={"user": f"Q:{n}"}).status_code for n in ("first", "second")]

    assert run(two, [1]).status().succeeded == 1
    assert [asked.prompt for asked in vendor.answered] == ["Q:first", "Q:second"]


def test_a_call_that_keeps_failing_ends_while_its_fallback_is_down(app, vendor, asker):
    with closing(Vendor()) as second:
        ask = asker(fallback=app.provider("spare", url=f"{second.url}/v1"))
        second.instead = lambda asked: refusal(503)
        vendor.instead = lambda asked: refusal(500) if len(vendor.asked) < 6 else None
        item = run(app.job("work", retries=0, backoff=0.001)(lambda item, ctx: ask(1)), [1]).item("0")
    assert (item.state, len(vendor.asked)) == ("failed", 3)
    assert "HTTP 500" in item.error


def test_calls_that_report_no_usage_go_side_by_side_under_a_budget(app, vendor):
    client = app.provider("ocr", prices={MODEL: {"input": 0, "output": 0}}).client(base_url=vendor.url)
    pair, requests = threading.Barrier(2), count()
    vendor.instead = lambda asked: {"n": pair.wait(5)} if next(requests) in (1, 2) else None
    job = app.job("read", retries=0)(lambda item, ctx: client.post("/ocr", json={"model": MODEL}).status_code)
    assert (run(job, range(3), budget={"usd": 5}).status().succeeded, vendor.most_at_once) == (3, 2)


@pytest.mark.parametrize("cache", [None, 3600])
def test_a_bad_answer_whose_error_a_batch_returns_is_asked_for_again(app, vendor, asker, cache):
    ask, bad = asker(cache=cache), {"Q:0": "{", "Q:2": "{"}
    vendor.instead = lambda asked: bad.pop(asked.prompt, None)

    @app.job("batched", batch=2, retries=1, backoff=0)
    async def batched(items, ctx):
        async def one(item):
            return json.loads(await ask.atext(item.data))

        return await asyncio.gather(*map(one, items), return_exceptions=True)

    assert [run(batched, items).status().succeeded for items in ([0], [1, 2])] == [1, 2]
    assert len(vendor.answered) == 5


@pytest.mark.parametrize("name", ["access_token", "accessToken", "AccessToken", "token", "session_token", "jwt"])
@pytest.mark.parametrize("within", [[], ["data", "session"]])
def test_a_sign_in_is_made_afresh_and_never_stored(app, url, vendor, name, within):
    client, seen = app.provider("parser").client(base_url=vendor.url), []
    keys = [*within, name]
    vendor.instead = lambda asked: reduce(
        lambda value, key: {key: value}, keys[::-1], f"granted-{len(vendor.asked):012}"
    )

    @app.job("signs", backoff=0)
    def signs(item, ctx):
        seen.append(int(reduce(getitem, keys, client.post("/sign-in").json()).removeprefix("granted-")))
        if ctx.attempt == 1:
            raise ConnectionError

    run(signs, [1])
    assert (seen, tables_with(url, "granted-")) == ([1, 2], set())


def test_an_answer_about_a_word_is_no_sign_in(app, vendor):
    client = app.provider("parser").client(base_url=vendor.url)
    vendor.instead = lambda asked: {"token": "running", "top": [{"token": "internationalisations"}]}

    @app.job("tags", backoff=0)
    def tags(item, ctx):
        client.post("/tag")
        if ctx.attempt == 1:
            raise ConnectionError

    assert (run(tags, [1]).status().succeeded, len(vendor.asked)) == (1, 1)


def test_an_embedding_has_its_makers_price_behind_a_proxy(app, vendor):
    client = app.provider("llm").client(base_url=vendor.url)
    vendor.instead = lambda asked: {"data": [], "usage": {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}}
    body = {"model": "text-embedding-3-small", "input": "A paper."}
    embed = app.job("embed")(lambda item, ctx: client.post("/v1/embeddings", json=body).status_code)
    assert run(embed, [1]).status().spent == {"tokens": 1_000_000, "usd": Decimal("0.02")}


def test_an_answer_that_counts_its_cached_input_apart_is_kept_and_priced(app, vendor, ask):
    usage = {"prompt_tokens": 100, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 900}}
    vendor.instead = lambda asked: respond(asked.path, asked.body, {"n": 1}, usage)
    task = run(app.job("work")(lambda item, ctx: ask(1)), [1])
    assert (task.status().succeeded, task.status().spent) == (1, {"tokens": 1000, "usd": Decimal("0.00065")})
