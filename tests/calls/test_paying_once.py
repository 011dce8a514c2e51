"""Plain SDK code pays for each good answer once."""

import asyncio
import contextvars
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from pydantic import BaseModel

from fanout_core import Item, PermanentError, RetryLater
from fanout_core.supervisor.inline import inline_worker
from tests.calls.conftest import run
from tests.support.postgres import query
from tests.support.vendor import KEY, MODEL, PRICE, Cut, refusal
from tests.support.waiting import wait_until


def prompts(vendor):
    return Counter(asked.prompt.removeprefix("Q:") for asked in vendor.answered)


def once(vendor, bad):
    """Give these answers the first time that their prompts are asked."""
    vendor.instead = lambda asked: bad.pop(asked.prompt.removeprefix("Q:"), None)


def test_through_an_outage_and_malformed_answers_no_good_answer_is_bought_twice(app, vendor, ask):
    requests, answers, failures = count(), count(1), Counter()

    def trouble(asked):
        if 30 <= next(requests) < 70:
            return refusal(503)
        if next(answers) % 7 == 0 and failures[asked.prompt] < 2:
            failures[asked.prompt] += 1
            return f'{{"n": "cut off in {asked.prompt}'
        return None

    vendor.instead = trouble
    job = app.job("three", backoff=0.01)(lambda item, ctx: [ask(f"{item.data} {part}") for part in "abc"])
    task = run(job, range(40))
    good = [asked for asked in vendor.answered if isinstance(asked.answer, dict)]
    assert (task.status().succeeded, len(good), task.status().spent) == (40, 120, vendor.bill)
    assert sorted(n for item in task.items() for n in item.result) == sorted(asked.answer["n"] for asked in good)
    calls = list(task.calls())
    assert sum(call.discarded for call in calls) == failures.total() > 10
    assert sum(call.usd for call in calls) == vendor.bill["usd"]


def test_an_item_of_fifty_calls_outlasts_five_malformed_answers(app, vendor, ask):
    once(vendor, {str(number): "{" for number in range(5, 50, 10)})
    task = run(app.job("fifty", backoff=0)(lambda item, ctx: [ask(number) for number in range(50)]), [1])
    assert (task.status().succeeded, len(vendor.answered), len(task.item("0").history)) == (1, 55, 5)


class Numbered(BaseModel):
    n: int


async def parsed_later(ask, count):
    return [json.loads(text)["n"] for text in await asyncio.gather(*map(ask.atext, range(count)))]


async def parsed_by_the_sdk(ask, count):
    asking = (ask.aclient.responses.parse(model=MODEL, input=f"Q:{n}", text_format=Numbered) for n in range(count))
    return [answer.output_parsed.n for answer in await asyncio.gather(*asking)]


async def in_a_row(ask, count):
    return [json.loads(text)["n"] for text in [await ask.atext(number) for number in range(count)]]


@pytest.mark.parametrize(
    ("handler", "bad", "most"),
    [
        (parsed_later, "{", 6),
        (parsed_by_the_sdk, "{}", 6),
        (in_a_row, "{", 6),
        (parsed_later, "{}", 11),  # A KeyError does not say which answer it was.
        (in_a_row, "{}", 13),
    ],
)
def test_one_bad_answer_among_five_that_are_parsed_later_is_found(app, vendor, ask, handler, bad, most):
    once(vendor, {"1": bad})

    @app.job("five", backoff=0)
    async def five(item, ctx):
        return await handler(ask, 5)

    assert run(five, [1]).status().succeeded == 1
    assert len(vendor.answered) <= most


def test_a_bad_answer_among_calls_side_by_side_is_found_though_another_comes_last_in_each_run(app, vendor, ask):
    once(vendor, {"0": "{}"})
    orders = iter([[0, 1, 2], [2, 0, 1], [0, 1, 2], [0, 1, 2]])

    @app.job("three", backoff=0)
    async def three(item, ctx):
        texts = [await asyncio.create_task(ask.atext(number)) for number in next(orders)]
        return [json.loads(text)["n"] for text in texts]

    task = run(three, [1])
    assert (task.status().succeeded, len(task.item("0").history), prompts(vendor)) == (1, 2, {"0": 2, "1": 2, "2": 3})


def test_many_bad_answers_among_gathered_calls_cost_no_good_one(app, vendor, ask):
    once(vendor, {str(number): f"{{{number}" for number in range(0, 30, 4)})

    @app.job("thirty", backoff=0)
    async def thirty(item, ctx):
        return await parsed_later(ask, 30)

    assert (run(thirty, [1]).status().succeeded, len(vendor.answered)) == (1, 38)


@pytest.mark.parametrize("prompt", [time.monotonic_ns, str], ids=["with the time", "fixed"])
def test_a_handler_that_always_raises_fails_after_its_retries(app, vendor, ask, prompt):
    task = run(app.job("bug", backoff=0)(lambda item, ctx: ask(prompt()) / 0), [1])
    assert (task.item("0").state, task.item("0").attempts, len(vendor.answered)) == ("failed", 4, 4)


def test_an_error_that_is_not_the_answers_fault_discards_nothing(app, vendor, ask):
    errors = [ConnectionError(), RetryLater(0), PermanentError("no")]

    @app.job("other", backoff=0)
    def other(item, ctx):
        answer = ask("x")
        if errors:
            raise errors.pop(0)
        return answer

    task = run(other, [1])
    task.retry_failed()
    assert (task.run(progress=False).item("0").result, len(vendor.answered)) == (1, 1)


def test_the_same_request_gets_its_own_answer_each_time_and_again_on_a_replay(app, vendor, ask):
    seen = []

    @app.job("samples", backoff=0)
    def samples(item, ctx):
        answers = [ctx.step("first", lambda: ask("same")), ask("same"), ask("same")]
        seen.append(answers)
        if ctx.attempt == 1:
            raise ConnectionError
        return answers

    results = [item.result for item in run(samples, [0] * 5).items()]
    assert sorted(n for answers in results for n in answers) == list(range(1, 16))
    assert sorted(seen) == sorted(results * 2)


SCRIPT = """
import json, sys
from fanout_core import Fanout
from openai import OpenAI

app = Fanout()
app.queue("default", 3)
client = OpenAI(http_client=app.provider("llm").client(), base_url=sys.argv[1], api_key="{key}")

@app.job("two")
def two(item, ctx):
    ask = lambda prompt: client.responses.create(model="m", input=f"Q:{{item.data}} {{prompt}}").output_text
    return [json.loads(ask(prompt))["prompt"] for prompt in ("first", sys.argv[2])]

print(json.dumps([item.result for item in two.run(list(sys.argv[3])).items()]))
"""


@pytest.mark.slow
def test_a_killed_script_pays_only_for_its_new_prompt_and_a_finished_one_asks_afresh(url, vendor, monkeypatch):
    monkeypatch.setenv("FANOUT_DATABASE_URL", url)
    command, killed = [sys.executable, "-c", SCRIPT.format(key=KEY), f"{vendor.url}/v1"], threading.Event()
    hanging = {"Q:f old", "Q:g first", "Q:h first"}
    vendor.instead = lambda asked: refusal(500) if asked.prompt in hanging and killed.wait(60) else None
    with subprocess.Popen([*command, "old", "abcdefghij"]) as script:
        try:
            wait_until(lambda: hanging <= {asked.prompt for asked in vendor.asked}, 60)
        finally:
            script.kill()
    killed.set()
    vendor.instead, before = lambda asked: None, prompts(vendor)
    assert before.total() == 11

    # Its items are in another order now, as those of a folder may be.
    again = [*command, "new", "jihgfedcba"]
    results = json.loads(subprocess.run(again, capture_output=True, check=True).stdout)
    assert results == [[f"Q:{item} first", f"Q:{item} new"] for item in "jihgfedcba"]
    assert prompts(vendor) - before == Counter(
        [f"{item} new" for item in "abcdefghij"] + [f"{i} first" for i in "ghij"]
    )
    subprocess.run(again, capture_output=True, check=True)
    assert prompts(vendor).total() == 11 + 14 + 20


def test_a_run_after_unfinished_runs_gives_each_of_their_answers_to_one_item(app, vendor, ask):
    job = app.job("samples")(lambda item, ctx: ask("same"))
    run(job, [0] * 9, sample=2)
    assert run(job, ["other"]).status().succeeded == 1
    run(job, [0] * 9, sample=1)
    assert run(job, [0] * 9, group="another").status().spent["usd"] == 9 * PRICE
    last = run(job, [0] * 9)
    assert (len({item.result for item in last.items()}), last.status().spent["usd"]) == (9, 7 * PRICE)
    assert run(job, [0] * 9).status().spent["usd"] == 9 * PRICE


def test_a_rerun_or_a_redo_asks_only_what_has_changed_or_is_refreshed(app, vendor, ask):
    part = app.job("part")(lambda item, ctx: ask(f"part {item.data}"))

    @app.job("whole")
    def whole(item, ctx):
        parts = [each.result for each in ctx.map("parts", part, ["x", "x"]).items()]
        return [*parts, ask("fixed"), ctx.step("inner", lambda: ask("inner")), ask(ctx.params["prompt"])]

    def newly_asked(task):
        before = prompts(vendor)
        assert task.run(progress=False).status().succeeded == 1
        return prompts(vendor) - before

    first = run(whole, [Item("k", 1)], params={"prompt": "old"})
    second = first.rerun({"prompt": "new"})
    assert newly_asked(second) == {"new": 1}
    assert second.item("k").result[:4] == first.item("k").result[:4]
    assert [(call.reused, call.usd) for call in second.calls()] == [(True, 0)] * 2 + [(False, PRICE)] + [(True, 0)] * 2
    first.delete()
    assert newly_asked(second.rerun()) == {}
    assert newly_asked(second.rerun(refresh=["inner"])) == {"inner": 1}
    assert newly_asked(second.rerun(refresh=["llm"])) == {"part x": 2, "fixed": 1, "inner": 1, "new": 1}
    second.redo(["k"])
    assert newly_asked(second) == {}
    second.redo(["k"], refresh=["inner"])
    assert newly_asked(second) == {"inner": 1}
    second.redo(["k"], refresh=["parts"])
    assert newly_asked(second) == {"part x": 2}
    second.redo(["k"], refresh=["llm"])
    assert newly_asked(second) == {"part x": 2, "fixed": 1, "inner": 1, "new": 1}


def test_with_cache_other_tasks_reuse_the_good_answers(app, vendor, asker):
    ask = asker(cache=3600)
    once(vendor, {"b": "{"})
    job = app.job("cached", retries=0)(lambda item, ctx: ctx.step("outer", lambda: ask(item.data)))
    first, second, third = (run(job, ["a", "b"]) for _ in range(3))
    assert [task.status().succeeded for task in (first, second, third)] == [1, 2, 2]
    assert (prompts(vendor), [call.reused for call in third.calls()]) == ({"a": 1, "b": 2}, [True, True])
    third.rerun(refresh=["outer"]).run(progress=False)
    run(job, ["a"], group="another")
    assert prompts(vendor) == {"a": 3, "b": 3}


@pytest.mark.parametrize("politely", [False, True])
def test_a_stream_is_replayed_whole_and_one_that_breaks_off_is_not_stored(app, vendor, ask, politely):
    once(vendor, {"x": Cut(politely)})
    seen = []

    @app.job("streams", backoff=0)
    def streams(item, ctx):
        chunks = ask.client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": "Q:x"}], stream=True
        )
        seen.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        if ctx.attempt == 1:
            raise ConnectionError

    task = run(streams, [1])
    assert (seen, len(vendor.asked)) == (['{"n":2,"prompt":"Q:x"}'] * 2, 2)
    [call] = task.calls()
    assert (task.status().spent, call.response[0]["choices"][0]["delta"]["content"]) == (vendor.bill, seen[0])


def test_a_thread_of_the_handlers_own_needs_its_context(app, vendor, ask):
    @app.job("threads")
    def threads(item, ctx):
        with ThreadPoolExecutor() as pool:
            return (pool.submit(contextvars.copy_context().run, ask, 1) if item.data else pool.submit(ask, 0)).result()

    lost, kept = run(threads, [False, True]).items()
    assert (lost.state, lost.attempts, kept.result, prompts(vendor)) == ("failed", 1, 1, {"1": 1})
    assert "contextvars.copy_context().run" in lost.error
    assert ask("outside any handler") == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused_and_does_not_hang(app, vendor, ask):
    @app.job("forks")
    def forks(item, ctx):
        if (child := os.fork()) == 0:
            try:
                ask(1)
            finally:
                os._exit(7 if "forked process" in str(sys.exc_info()[1]) else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert (run(forks, [1]).item("0").result, vendor.asked) == (7, [])


def test_a_call_that_the_handler_gave_up_on_is_on_record_beside_its_second_try(app, vendor, ask):
    second = threading.Event()
    vendor.instead = lambda asked: second.set() if len(vendor.asked) == 2 else second.wait(60) and None

    @app.job("impatient")
    async def impatient(item, ctx):
        first = asyncio.ensure_future(ask.atext("x"))
        await asyncio.to_thread(wait_until, lambda: vendor.asked)
        first.cancel()
        await asyncio.wait([first])
        await ask.atext("x")
        await asyncio.to_thread(wait_until, lambda: len(list(app.task(ctx.task_id).calls())) == 2, 10)

    task = run(impatient, [1])
    assert (task.item("0").attempts, task.status().spent) == (1, vendor.bill)


def test_a_blocking_client_in_an_async_handler_is_refused(app, vendor, ask):
    @app.job("blocks")
    async def blocks(item, ctx):
        return ask(1)

    assert "async_client()" in run(blocks, [1]).item("0").error
    assert vendor.asked == []


def test_a_parsers_api_is_paid_once_and_polled_until_it_is_ready(app, vendor):
    client, states = app.provider("parser").client(base_url=vendor.url), iter(["pending", "pending", "done"])
    vendor.instead = lambda asked: {"id": 7} if asked.path == "/jobs" else {"state": next(states)}

    @app.job("parse")
    def parse(item, ctx):
        job = client.post("/jobs", files={"file": ("a.pdf", b"\xff%PDF")}).json()["id"]
        if (state := client.get(f"/jobs/{job}").json()["state"]) == "pending":
            raise RetryLater(0)
        return state

    task = run(parse, [1])
    assert (task.item("0").result, task.status().spent) == ("done", {})
    assert [asked.path for asked in vendor.asked] == ["/jobs", "/jobs/7", "/jobs/7", "/jobs/7"]


def test_a_batch_and_hooks_are_paid_once_and_a_listing_sees_what_is_new(app, vendor, ask):
    tries = Counter()

    def twice(name):
        answer = ask(name)
        tries[name] += 1
        if tries[name] == 1:
            raise ConnectionError
        return answer

    job = app.job("batched", batch=10, backoff=0)(lambda items, ctx: [twice("batch")] * len(items))
    job.items(lambda params: [twice("listing")] * 3)
    job.on_finish(lambda task: twice("finish"))
    task = run(job, None)
    assert (task.status().succeeded, task.status().spent) == (3, vendor.bill)
    assert prompts(vendor) == {"listing": 2, "batch": 1, "finish": 1}


def test_a_worker_that_stops_pays_for_no_further_call_and_repeats_none(app, url, vendor, ask):
    go = threading.Event()
    vendor.instead = lambda asked: None if go.wait(60) else refusal(500)

    @app.job("many")
    async def many(item, ctx):
        # An error is swallowed here, and so must be what unwinds the run.
        return [(await asyncio.gather(ask.atext(number), return_exceptions=True))[0] for number in range(5)]

    with inline_worker(app):
        task = many.submit(range(3))
        wait_until(lambda: len(vendor.asked) == 3)
        app.broker.session.drain()
        go.set()
    assert (len(vendor.asked), task.status().settled) == (3, 0)
    assert (task.run(progress=False).status().succeeded, len(vendor.asked)) == (3, 15)
    assert query(url, "SELECT count(*) FROM fanout.step WHERE call IS NULL") == [(0,)]
