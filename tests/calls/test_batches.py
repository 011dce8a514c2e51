"""The items of a job with `batch` keep their answers, whichever of them run together next."""

import json
from collections import Counter

import pytest

from fanout_core import PermanentError, RetryLater
from fanout_core.runtime.broker.session import Session
from tests.support.vendor import MODEL, PRICE


def run(job, items):
    return job.run(items, progress=False)


def prompts(vendor):
    return Counter(asked.prompt.removeprefix("Q:") for asked in vendor.answered)


@pytest.mark.parametrize("bad", [0, 3, 7])
def test_a_split_pays_for_no_call_again(app, vendor, ask, bad):
    sizes = []

    @app.job("batched", batch=8)
    def batched(items, ctx):
        sizes.append(len(items))
        texts = [json.loads(ask.text(item.data))["prompt"] for item in items]
        if any(item.data == bad for item in items):
            raise PermanentError("bad input")
        return texts

    task = run(batched, range(8))
    assert (sizes[0], prompts(vendor)) == (8, Counter("01234567"))
    assert [item.result for item in task.items()] == [None if n == bad else f"Q:{n}" for n in range(8)]
    assert (task.status().spent, len(list(task.calls()))) == (vendor.bill, 8)


def test_an_item_whose_error_is_returned_keeps_its_answer_unless_that_may_be_the_cause(app, vendor, ask):
    errors = {1: ConnectionError()}

    @app.job("batched", batch=4, backoff=0, retries=1)
    def batched(items, ctx):
        return [ask(item.data) and errors.pop(item.data, "fine") for item in items]

    assert (run(batched, range(4)).status().succeeded, prompts(vendor)) == (4, Counter("0123"))
    errors[6] = KeyError()
    assert (run(batched, range(4, 8)).status().succeeded, prompts(vendor)) == (4, Counter("012345667"))


def test_each_bad_answer_that_a_returned_error_quotes_is_asked_for_again(app, vendor, ask):
    bad = {"Q:0": "{0", "Q:2": "{2"}
    vendor.instead = lambda asked: bad.pop(asked.prompt, None)

    def one(item):
        try:
            return ask(item.data)
        except ValueError as error:
            return error

    task = run(app.job("batched", batch=4, backoff=0, retries=1)(lambda items, ctx: [*map(one, items)]), range(4))
    assert (task.status().succeeded, prompts(vendor)) == (4, Counter("001223"))
    assert sorted(call.request["messages"][0]["content"] for call in task.calls() if call.discarded) == ["Q:0", "Q:2"]


def test_a_refresh_reaches_an_answer_that_another_item_holds(app, vendor, ask):
    broken = {1}

    @app.job("batched", batch=2)
    def batched(items, ctx):
        return [ask(item.data) and (PermanentError("no") if item.data in broken else "fine") for item in items]

    task = run(batched, range(2))
    broken.clear()
    task.redo(["1"], refresh=["llm"])
    assert (task.run(progress=False).status().succeeded, prompts(vendor)) == (2, Counter("011"))


def test_a_budget_counts_every_items_share_of_a_call_before_the_next(app, vendor, ask, monkeypatch):
    monkeypatch.setattr(Session, "report_spending", lambda *_: None)  # As when the dispatcher is busy.

    @app.job("batched", batch=8)
    def batched(items, ctx):
        return [[ask(f"{item.data} {n}") for n in range(1 if len(items) == 1 else 50)] for item in items]

    status = batched.run(range(40), budget={"usd": 25 * PRICE}, progress=False).status()
    assert (status.paused_by, status.spent, len(vendor.asked)) == ("budget", vendor.bill, 25)


@pytest.mark.parametrize("failing", [{1}, {0, 2}, "split"], ids=str)
def test_no_item_gets_the_answer_to_another_ones_equal_request(app, vendor, failing):
    client, sizes = app.provider("chat").client(base_url=vendor.url), []
    vendor.instead = lambda asked: {"owner": asked.headers["x-user"]} if asked.path == "/sessions" else None

    def one(item):
        client.post("/texts", json=item.data)
        return client.post("/sessions", headers={"x-user": item.data}).json()["owner"]

    @app.job("batched", batch=4, backoff=0)
    def batched(items, ctx):
        sizes.append(len(items))
        owners = [*map(one, items)]
        if len(sizes) == 1 and failing == "split":
            raise PermanentError("too many")
        return [ConnectionError() if len(sizes) == 1 and n in failing else owner for n, owner in enumerate(owners)]

    assert ([item.result for item in run(batched, list("abcd")).items()], sizes[0]) == (list("abcd"), 4)
    assert sum(asked.path == "/texts" for asked in vendor.asked) == 4


def test_a_batch_that_is_retried_whole_keeps_the_answers_to_its_equal_requests(app, vendor, ask):
    errors = [ConnectionError()]

    @app.job("batched", batch=4, backoff=0)
    def batched(items, ctx):
        samples = [ask("the same") for _ in items]
        if errors:
            raise errors.pop()
        return samples

    assert ([item.result for item in run(batched, range(4)).items()], len(vendor.asked)) == ([1, 2, 3, 4], 4)


def test_background_work_is_counted_though_another_item_held_its_start(app, vendor, ask):
    client, polls = ask.provider.client(base_url=vendor.url), Counter()

    def answer(asked):
        if asked.path == "/jobs":
            return {"id": asked.body}
        polls[job := asked.path.removeprefix("/jobs/")] += 1
        done = {"model": MODEL, "usage": {"input_tokens": 1000, "output_tokens": 0}}
        return {"id": job} | (done if job == "a" or polls[job] > 1 else {"status": "running"})

    def one(item):
        job = client.post("/jobs", json=item.data).json()["id"]
        return "usage" in client.get(f"/jobs/{job}").json() or RetryLater(0)

    vendor.instead = answer
    status = run(app.job("batched", batch=2)(lambda items, ctx: [*map(one, items)]), ["a", "b"]).status()
    assert (status.succeeded, len(vendor.asked), status.spent["tokens"]) == (2, 5, 2000)
