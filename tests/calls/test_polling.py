"""Work that goes on at a provider is begun once, seen as it is now, and counted once."""

from collections import Counter
from decimal import Decimal

import httpx2
import pytest

from fanout_core import RetryLater
from fanout_core.testing.answers import respond
from tests.support.vendor import MODEL, PRICE, TOKENS


def run(job, items, **options):
    return job.run(items, progress=False, **options)


class Parser:
    """Each of its jobs is done once it has been asked about more than `slowness` times."""

    def __init__(self, app, vendor, way="GET", unfinished=None, **options):
        self.client, self.way = app.provider("parser", **options).client(base_url=vendor.url), way
        self.begun, self.polls, self.slowness = [], Counter(), 3
        self._unfinished = unfinished or {"status": "pending"}
        vendor.instead = self._answer

    def begin(self, name):
        return self.client.post("/jobs", json={"name": name}).json()["id"]

    def is_done(self, job):
        asked = self.client.get(f"/jobs/{job}") if self.way == "GET" else self.client.post(self.way, json={"id": job})
        return "text" in asked.json()

    def _answer(self, asked):
        if asked.path == "/jobs":
            self.begun.append(asked.body["name"])
            return {"id": f"job-{asked.body['name']}", "status": "queued"}
        job = asked.body["id"] if asked.body else asked.path.removeprefix("/jobs/")
        self.polls[job] += 1
        return {"id": job} | ({"text": "read"} if self.polls[job] > self.slowness else self._unfinished)


@pytest.mark.parametrize(
    ("way", "unfinished"),
    [
        ("GET", None),
        ("GET", {"phase": 1}),
        ("/jobs/status", {"phase": 1}),
        ("/task/query", {"data": {"taskState": "IN_PROGRESS"}, "request_id": "r1"}),
        ("/getOperation", {"done": False}),
    ],
)
def test_jobs_that_are_polled_once_each_before_a_retry_later_are_all_seen_afresh(app, vendor, way, unfinished):
    parser = Parser(app, vendor, way, unfinished)

    @app.job("parse")
    def parse(item, ctx):
        if {parser.is_done(job) for job in [parser.begin(name) for name in "ab"]} != {True}:
            raise RetryLater(0)

    assert run(parse, [1]).status().succeeded == 1
    assert (parser.begun, parser.polls) == (["a", "b"], {"job-a": 4, "job-b": 4})


@pytest.mark.parametrize("way", ["GET", "/status"])
@pytest.mark.parametrize("error", [RetryLater(0), TimeoutError(), RuntimeError("not ready")], ids=repr)
def test_a_run_that_ends_while_a_job_is_under_way_neither_replays_that_nor_begins_it_again(app, vendor, way, error):
    parser = Parser(app, vendor, way)

    @app.job("parse", backoff=0)
    def parse(item, ctx):
        if {parser.is_done(parser.begin(name)) for name in "ab"} != {True}:
            raise error

    assert run(parse, [1]).status().succeeded == 1
    assert (parser.begun, parser.polls) == (["a", "b"], {"job-a": 4, "job-b": 4})


@pytest.mark.parametrize("way", ["GET", "/status"])
@pytest.mark.parametrize("seconds", [0, 0.2])
def test_a_loop_with_a_sleep_polls_once_a_turn_and_a_rerun_waits_no_more(app, vendor, way, seconds):
    parser, turns = Parser(app, vendor, way), []

    @app.job("parse")
    def parse(item, ctx):
        jobs = [parser.begin(name) for name in "ab"]
        while {parser.is_done(job) for job in jobs} != {True}:
            turns.append(ctx.task_id)
            ctx.sleep("wait", seconds)

    first = run(parse, [1])
    second = first.rerun().run(progress=False)
    assert (first.status().succeeded, second.status().succeeded, set(turns)) == (1, 1, {first.id})
    assert (parser.begun, parser.polls) == (["a", "b"], {"job-a": 4, "job-b": 4})


@pytest.mark.parametrize("way", ["GET", "/status"])
def test_a_run_that_sleeps_and_then_gives_up_is_followed_by_one_that_polls_afresh(app, vendor, way):
    parser = Parser(app, vendor, way)

    @app.job("parse", backoff=0)
    def parse(item, ctx):
        if {parser.is_done(job) for job in "ab"} != {True}:
            ctx.sleep("wait", 0.2)
            raise TimeoutError

    assert (run(parse, [1]).status().succeeded, parser.polls) == (1, {"a": 4, "b": 4})


def test_each_of_two_waits_has_all_its_sleeps(app, vendor):
    parser = Parser(app, vendor)

    @app.job("parse", retries=0)
    def parse(item, ctx):
        return [any(parser.is_done(job) or ctx.sleep("wait", 0.1) for _ in range(4)) for job in "ab"]

    assert (run(parse, [1]).item("0").result, parser.polls) == ([True, True], {"a": 4, "b": 4})


def test_a_retry_does_not_wait_again_for_work_that_was_done(app, vendor):
    parser, turns = Parser(app, vendor), []

    @app.job("parse", backoff=0)
    def parse(item, ctx):
        while not parser.is_done("a"):
            turns.append(ctx.attempt)
        if ctx.attempt == 1:
            raise ConnectionError

    assert (run(parse, [1]).status().succeeded, turns, parser.polls) == (1, [1] * 3, {"a": 4})


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("/check", {"task_id": "new", "status": "queued"}),
        ("/check", {"scanId": "new", "status": "queued"}),
        ("/status", {"id": "new"}),
        ("/files/7/parse", {"id": 7, "status": "processing"}),
        ("/query", {"matches": []}),
    ],
)
def test_what_begins_or_buys_something_is_no_poll(app, vendor, path, answer):
    client, errors = app.provider("parser").client(base_url=vendor.url), [RetryLater(0)] * 2
    vendor.instead = lambda asked: answer

    @app.job("parse")
    def parse(item, ctx):
        client.post(path, json={"file": 7})
        if errors:
            raise errors.pop()

    assert (run(parse, [1]).status().succeeded, len(vendor.asked)) == (1, 1)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("in_step", [False, True])
def test_a_response_is_counted_once_however_often_it_is_read(app, vendor, ask, background, in_step):
    usage = {"input_tokens": 1000, "output_tokens": 200, "input_tokens_details": {"cached_tokens": 400}}
    whole = respond("/responses", {"model": f"{MODEL}-dated"}, "text", usage).json()
    answers = [whole | {"status": status, "usage": None} for status in ("queued", "in_progress") if background]
    vendor.instead = lambda asked: httpx2.Response(200, json=answers.pop(0) if answers else whole)
    errors = [RetryLater(0), ValueError()]

    def create():
        return ask.client.responses.create(model=MODEL, input="Q:", background=background).id

    @app.job("reads", backoff=0)
    def reads(item, ctx):
        response = ctx.step("create", create) if in_step else create()
        if ask.client.responses.retrieve(response).status != "completed":
            raise RetryLater(0)
        ask.client.responses.cancel(response)
        ask.client.responses.retrieve(response)
        if errors:
            raise errors.pop(0)

    task = run(reads, [1], budget={"usd": 1})
    assert (task.status().succeeded, task.status().spent) == (1, {"usd": PRICE, "tokens": TOKENS})
    assert sum(call.usd or Decimal(0) for call in task.calls()) == PRICE


def test_work_whose_start_gives_only_an_id_is_counted_by_its_first_result(app, vendor, ask):
    result = {"id": "job-1", "model": MODEL, "usage": {"input_tokens": 1000, "output_tokens": 0}}
    vendor.instead = lambda asked: {"id": "job-1"} if asked.path == "/jobs" else result
    client = ask.provider.client(base_url=vendor.url)

    @app.job("parse")
    def parse(item, ctx):
        job = client.post("/jobs").json()["id"]
        return [client.get(f"/jobs/{job}").status_code for _ in range(2)]

    assert run(parse, [1]).status().spent == {"usd": Decimal("0.002"), "tokens": 1000}


@pytest.mark.parametrize("cache", [None, 60])
def test_a_record_whose_status_is_pending_is_bought_once_if_nobody_waits_for_it(app, vendor, cache):
    client = app.provider("patents", cache=cache).client(base_url=vendor.url)
    vendor.instead = lambda asked: {"number": 7, "status": "pending"}
    job = app.job("look")(lambda item, ctx: client.get("/patents/7").json())
    first = run(job, [1])
    second = run(job, [2]) if cache else first.rerun().run(progress=False)
    assert (second.status().succeeded, len(vendor.asked)) == (1, 1)


@pytest.mark.parametrize(("path", "tokens"), [("/summarise/doc-7", 1000), ("/v1/chat/completions/doc-7", None)])
def test_a_post_that_ends_in_its_answers_id_is_counted_unless_it_edits_an_earlier_answer(
    app, vendor, ask, path, tokens
):
    vendor.instead = lambda asked: {"id": "doc-7", "model": MODEL, "usage": {"input_tokens": 1000, "output_tokens": 0}}
    client = ask.provider.client(base_url=vendor.url)
    status = run(app.job("post")(lambda item, ctx: client.post(path).status_code), [1]).status()
    assert (status.succeeded, status.spent.get("tokens")) == (1, tokens)
