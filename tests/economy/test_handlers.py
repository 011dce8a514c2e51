"""Any handler runs under economy as it is, in few rounds, and pays half."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from itertools import count

import httpx2
import pytest

from fanout_core import InvalidInput
from tests.economy.app import QUICK
from tests.economy.conftest import both, prompts, run
from tests.support.postgres import query, tables_with
from tests.support.results import results
from tests.support.vendor import KEY, MODEL, PRICE, TOKENS, Vendor


@both
@pytest.mark.parametrize("items", [5, pytest.param(500, marks=pytest.mark.slow)])
def test_three_calls_in_a_row_take_three_rounds_at_half_the_price(app, url, shop, ask, items):
    task = run(
        app.job("work", retries=0, **QUICK)(lambda item, ctx: ask(ask(ask(item.data) + "a") + "b")), range(items)
    )
    assert results(task) == [f"{n}ab" for n in range(items)]
    assert (shop.sizes, len(set(prompts(shop))), shop.plain, shop.leftovers) == ([items] * 3, 3 * items, [], [])
    assert task.status().spent == {"usd": 3 * items * PRICE / 2, "tokens": 3 * items * TOKENS}
    item = task.item("1")
    assert (item.attempts, item.spent["usd"], item.steps) == (1, 3 * PRICE / 2, {})
    assert [(call.request["messages"][0]["content"], call.usd) for call in item.calls] == [
        (prompt, PRICE / 2) for prompt in ("Q:1", "Q:1a", "Q:1ab")
    ]
    assert query(url, "SELECT id FROM fanout.request UNION ALL SELECT id FROM fanout.provider_order") == []


@pytest.mark.parametrize("way", ["gather", "swallowing", "group", "background", "threads", "few_threads"])
def test_calls_side_by_side_share_a_round(app, shop, ask, way):
    async def awaits(item, ctx):
        calls = [ask.later(f"{item.data}{part}") for part in "abb"]
        if way == "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(call) for call in calls]
            parts = [task.result() for task in tasks]
        elif way == "background":
            tasks = [asyncio.create_task(call) for call in calls[1:]]
            parts = [await calls[0], *await asyncio.gather(*tasks)]
        else:
            parts = await asyncio.gather(*calls, return_exceptions=way == "swallowing")
        return await ask.later("+".join(map(str, parts)))

    def blocks(item, ctx):
        with ThreadPoolExecutor(3 if way == "threads" else 2) as pool:
            futures = [pool.submit(copy_context().run, ask, f"{item.data}{part}") for part in "abb"]
        return ask("+".join(future.result() for future in futures))

    task = run(app.job("work", retries=0, **QUICK)(blocks if "threads" in way else awaits), range(2))
    assert (results(task), shop.sizes) == (["0a+0b+0b", "1a+1b+1b"], [6, 2])


def test_a_step_that_swallows_the_wait_stores_no_hole(app, shop, ask):
    @app.job("work", retries=0, **QUICK)
    async def work(item, ctx):
        async def answers():
            found = await asyncio.gather(ask.later("a"), ask.later("b"), return_exceptions=True)
            return [each for each in found if isinstance(each, str)]

        [parts] = await asyncio.gather(ctx.astep("parts", answers), return_exceptions=True)
        return await ctx.astep("joined", lambda: str(parts))

    assert (results(run(work, [1])), shop.sizes) == (["['a', 'b']"], [2])


def test_steps_subtasks_and_on_finish_wait_too_and_subtasks_share_batches(app, shop, ask):
    part = app.job("part", **QUICK)(lambda item, ctx: ctx.step("ask", lambda: ask(item.data)))

    @app.job("whole", **QUICK)
    def whole(item, ctx):
        return ask("+".join(results(ctx.map("parts", part, [f"{item.data}a", f"{item.data}b"]))))

    whole.on_finish(lambda task: ask(" ".join(results(task))))
    status = run(whole, range(3), budget={"usd": 100}).status()
    assert (status.result, shop.sizes, shop.plain) == ("0a+0b 1a+1b 2a+2b", [6, 3, 1], [])
    assert (status.spent["usd"], shop.leftovers) == (10 * PRICE / 2, [])


def test_responses_and_embeddings(app, shop, ask):
    vectors = {"object": "list", "model": MODEL, "data": [{"index": 0, "embedding": [0.5]}]}
    usage = {"usage": {"prompt_tokens": 1000, "total_tokens": 1000}}
    shop.vendor.instead = lambda asked: (
        httpx2.Response(200, json=vectors | usage) if "embed" in asked.path else "a\u2028b"
    )

    @app.job("work", **QUICK)
    def work(item, ctx):
        text = ask.client.responses.create(model=MODEL, input="Q:1").output_text
        return [text, ask.client.embeddings.create(model=MODEL, input=[text]).data[0].embedding]

    task = run(work, [1])
    assert (results(task), shop.plain) == ([["a\u2028b", [0.5]]], [])
    assert [batch.about["endpoint"] for batch in shop.batches] == ["/v1/responses", "/v1/embeddings"]
    assert [str(call.usd) for call in task.calls()] == ["0.0017", "0.001"]


@pytest.mark.parametrize("tool", [False, True])
@pytest.mark.parametrize(("protocol", "api"), [("openai", "chat"), ("openai", "responses"), ("anthropic", "messages")])
def test_a_streamed_request_is_ordered_whole_and_given_back_as_a_stream(app, shop, ask, api, tool):
    shop.vendor.instead = lambda asked: {"a": 1}
    messages, schema = [{"role": "user", "content": "Q:1"}], {"type": "object"}

    @app.job("work", retries=0, **QUICK)
    def work(item, ctx):
        if api == "chat":
            tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]} if tool else {}
            chunks = ask.client.chat.completions.create(model=MODEL, messages=messages, stream=True, **tools)
            deltas = [chunk.choices[0].delta for chunk in chunks]
            return "".join(
                each.tool_calls[0].function.arguments if each.tool_calls else each.content or "" for each in deltas
            )
        if api == "responses":
            tools = {"tools": [{"type": "function", "name": "f", "parameters": schema}]} if tool else {}
            with ask.client.responses.stream(model=MODEL, input="Q:1", **tools) as stream:
                text = "".join(event.delta for event in stream if event.type.endswith(".delta"))
                return stream.get_final_response().output and text
        tools = {"tools": [{"name": "f", "input_schema": schema}]} if tool else {}
        with ask.client.messages.stream(model=MODEL, max_tokens=9, messages=messages, **tools) as stream:
            [block] = stream.get_final_message().content
            return json.dumps(block.input) if tool else block.text

    task = run(work, [1])
    assert (json.loads(*results(task)), task.status().spent["usd"], shop.plain) == ({"a": 1}, PRICE / 2, [])


@pytest.mark.parametrize("protocol", ["anthropic"])
def test_a_requests_own_headers_go_with_its_batch_and_no_key_is_stored(app, url, shop, ask):
    found = []
    shop.held = lambda batch: found.extend(tables_with(url, KEY))
    job = app.job("work", **QUICK)(lambda item, ctx: ask(1, extra_headers={"anthropic-beta": item.data}))
    assert results(run(job, ["one", "two", "one"])) == ["1"] * 3
    assert ({batch.headers["anthropic-beta"]: batch.size for batch in shop.batches}, found) == (
        {"one": 2, "two": 1},
        [],
    )


def test_with_a_cache_the_same_request_is_paid_for_once(app, shop, asker):
    ask = asker(cache=3600)
    job = app.job("work", **QUICK)(lambda item, ctx: ask(item.data))
    first, second = run(job, list("abaa")), run(job, ["b", "c"])
    assert (results(first), results(second), shop.sizes) == (list("abaa"), ["b", "c"], [2, 1])
    assert (first.status().spent["usd"], sum(call.reused for call in first.calls())) == (PRICE, 2)


def test_with_no_record_nothing_is_left_of_a_request(app, url, asker):
    ask = asker(record=False)
    task = run(app.job("work", **QUICK)(lambda item, ctx: len(ask("private" + "words"))), [1])
    assert (results(task), [call.usd for call in task.calls()], tables_with(url, "privatewords")) == (
        [12],
        [PRICE / 2],
        set(),
    )


def test_an_answer_that_the_handler_cannot_use_is_ordered_again(app, shop, ask):
    shop.vendor.instead = lambda asked: "no JSON" if len(shop.vendor.asked) == 1 else None
    task = run(app.job("work", **QUICK)(lambda item, ctx: ask(1)), [1])
    assert (results(task), [call.discarded for call in task.calls()]) == (["1"], [True, False])


def test_a_request_that_differs_on_every_run_fails_its_item_and_is_not_ordered_for_ever(app, shop, ask):
    clock = count()
    task = run(app.job("work", **QUICK)(lambda item, ctx: ask(f"{ask('same')} {next(clock)}")), [1])
    assert "differs on every run" in task.item("0").error
    assert prompts(shop) == ["same", "same 0", "same 1"]


def test_a_call_that_names_no_model_has_one_price_and_is_made_at_once(app, shop, ask):
    search = app.provider("search").client(base_url=shop.vendor.url)
    task = run(
        app.job("work", **QUICK)(lambda item, ctx: ask(search.post("/find", json=["Q:a"]).json()["prompt"])), [1]
    )
    assert (results(task), shop.sizes) == (["Q:a"], [1])


def test_a_sample_shows_both_prices_and_the_rest_is_resumed_at_half(app, shop, ask):
    task = run(
        app.job("work", **QUICK)(lambda item, ctx: ask(ask(item.data) + "a")), range(42), sample=2, economy=False
    )
    status = task.status()
    assert (status.projected["usd"], status.projected_with_economy["usd"]) == (84 * PRICE, 44 * PRICE)
    task.resume({"usd": 50 * PRICE}, economy=True)
    status = task.run(progress=False).status()
    assert (status.succeeded, status.economy, status.spent["usd"], shop.sizes) == (42, True, 44 * PRICE, [40, 40])
    assert (task.rerun().status().economy, task.rerun(economy=60).status().economy) == (True, 60)


def test_a_sample_of_a_job_with_batch_shows_no_price_with_economy(app, ask):
    job = app.job("work", batch=2, **QUICK)(lambda items, ctx: [ask(item.data) for item in items])
    status = run(job, range(6), sample=2, economy=False).status()
    assert (status.paused_by, status.projected["usd"], status.projected_with_economy) == ("sample", 6 * PRICE, {})


def test_a_record_whose_status_is_pending_stays_the_same_through_the_rounds(app, ask):
    with closing(Vendor()) as office:
        office.instead = lambda asked: {"status": "pending", "seen": len(office.asked)}
        client = app.provider("patents").client(base_url=office.url)
        task = run(app.job("work", **QUICK)(lambda item, ctx: ask(client.get("/patents/7").json()["seen"])), [1])
    assert (task.status().succeeded, len(office.asked)) == (1, 1)


@pytest.mark.parametrize("bad", [0, -1, "yes", float("nan"), None])
def test_a_bad_economy_is_refused(app, bad):
    with pytest.raises(InvalidInput, match="economy must be"):
        app.job("work")(lambda item, ctx: 1).submit([1], economy=bad)
