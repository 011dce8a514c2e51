"""Each call is on record, and no credential is."""

import base64
import json
import random
from datetime import UTC, datetime

import httpx2
import pytest
from pydantic import BaseModel

from fanout_core import Fanout
from fanout_core.model.errors import Misuse
from fanout_core.model.response import HttpError
from fanout_core.testing import ItemRun, call_handler
from tests.calls.conftest import Asker, run
from tests.support.postgres import query, tables_with
from tests.support.vendor import MODEL, PRICE, TOKENS, refusal


def test_a_call_has_what_was_asked_and_answered_and_goes_with_its_task(app, url, vendor, ask):
    began = datetime.now(UTC)
    task = run(
        app.job("work")(lambda item, ctx: [ask(f"{item.data} {n} 中文 \0") for n in range(3)]), ["secretive", "b"]
    )
    first = task.item("0").calls[0]
    assert (first.provider, first.model, first.tokens, first.usd, first.key) == ("llm", MODEL, TOKENS, PRICE, "0")
    assert first.request == {"model": MODEL, "messages": [{"role": "user", "content": "Q:secretive 0 中文 \0"}]}
    answer = json.loads(first.response["choices"][0]["message"]["content"])
    assert (first.request_id, first.reused, first.discarded) == (f"req_{answer['n']}", False, False)
    assert began < first.at < datetime.now(UTC) and first.seconds >= 0
    asked = [call.request["messages"][0]["content"][2:].partition(" 中")[0] for call in task.calls()]
    assert asked == [f"{item} {n}" for item in ("secretive", "b") for n in range(3)]
    assert task.item("0").steps == {}
    task.delete()
    assert tables_with(url, "secretive") == set()


def test_a_large_image_is_on_record_without_its_bytes(app, url, vendor, ask):
    image = "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(10_000_000)).decode()
    content = [{"type": "input_text", "text": "Q:what is it"}, {"type": "input_image", "image_url": image}]

    @app.job("work", backoff=0)
    def work(item, ctx):
        ask.client.responses.create(model=MODEL, input=[{"role": "user", "content": content}])
        if ctx.attempt == 1:
            raise ConnectionError

    [call] = run(work, [1]).calls()
    text, picture = call.request["input"][0]["content"]
    assert (text, picture["image_url"]) == (content[0], "[10,000,018 bytes left out]")
    assert [asked.body["input"][0]["content"] for asked in vendor.asked] == [content]


def test_with_no_record_an_answer_lasts_until_its_item_succeeds(app, url, vendor, asker):
    ask, stored = asker(record=False), []

    @app.job("work", backoff=0)
    def work(item, ctx):
        ask("confidential")
        stored.append(
            query(url, "SELECT request, strpos(value::text, 'confidential') > 0 FROM fanout.step WHERE call ? 'at'")
        )
        if ctx.attempt == 1:
            raise ConnectionError

    [call] = run(work, [1]).calls()
    assert (stored, len(vendor.asked)) == ([[(None, True)]] * 2, 1)
    assert (call.request, call.response, call.usd, tables_with(url, "confidential")) == (None, None, PRICE, set())


def test_no_key_is_in_the_database_or_the_logs(app, url, vendor, capfd, caplog):
    keys = [f"{name}-0123456789abcdef" for name in ("header", "query", "body", "granted")]
    client = app.provider("api").client(
        base_url=vendor.url, headers={"x-api-key": keys[0]}, params={"api_key": keys[1]}
    )
    answers = {"echo": {"you sent": keys[:2]}, "token": {"access_token": keys[3]}, "bad": refusal(500, keys[0])}
    vendor.instead = lambda asked: answers[asked.path[1:].partition("?")[0]]

    @app.job("work", retries=0, backoff=0)
    def work(item, ctx):
        assert client.post("/token", data={"client_secret": keys[2]}).json() == answers["token"]
        return client.post(f"/{item.data}", json={"auth": {"api_key": keys[2]}}).json()

    caplog.set_level("INFO")
    task = run(work, ["echo", "bad"])
    assert (task.status().succeeded, task.status().failed, len(list(task.calls()))) == (1, 1, 3)
    logged = "".join(capfd.readouterr()) + caplog.text
    assert "HTTP 500" in logged
    for secret in (*keys, "crumbs0123456789"):
        assert (tables_with(url, secret), secret in logged) == (set(), False)


def test_what_only_looks_like_a_key_stays_in_the_answer_and_tells_requests_apart(app, vendor):
    client = app.provider("api", cache=3600).client(base_url=vendor.url)
    vendor.instead = lambda asked: httpx2.Response(200, json=asked.path, headers={"x-next-token": "page-0123456789"})

    @app.job("look_up")
    def look_up(item, ctx):
        response = client.get("/", params={"key": item.data, "keyword": item.data})
        return [response.json(), response.headers["x-next-token"]]

    for key in ("record-0123456789", "record-9876543210", "record-0123456789"):
        assert run(look_up, [key]).item("0").result == [f"/?key={key}&keyword={key}", "page-0123456789"]
    assert len(vendor.asked) == 2


class Verdict(BaseModel):
    trial: bool


@pytest.fixture
def screen(vendor):
    app = Fanout()
    ask = Asker(app, vendor)

    @app.job("screen", backoff=0)
    def screen(item, ctx):
        verdict = ask.client.responses.parse(model=MODEL, input=item.data, text_format=Verdict).output_parsed
        return verdict.trial and ask.text("summarise")

    yield app, screen
    assert vendor.asked == []


def test_a_test_supplies_the_answers_with_no_network_or_database(screen):
    _, job = screen
    run = call_handler(job, "a paper", answers=[Verdict(trial=True), "It is short."])
    assert (run.result, run.calls[0].request["input"]) == ("It is short.", "a paper")
    assert run.spent["usd"] == sum(call.usd for call in run.calls) > 0
    assert call_handler(job, "x", answers=lambda request: {"trial": request["input"] != "x"}).result is False
    with pytest.raises(Misuse, match="used up"):
        call_handler(job, "x", answers=[{"trial": True}])


def test_a_test_sees_the_replay_and_the_errors_that_a_worker_would(screen):
    run = ItemRun(screen[1], "x", answers=["{", {"trial": True}, httpx2.Response(503), "done"])
    with pytest.raises(ValueError, match="Invalid JSON"):
        run.call()
    with pytest.raises(HttpError, match="503"):
        run.call()
    assert (run.call(), [call.discarded for call in run.calls]) == ("done", [True, False, False])


def test_the_fixture_takes_answers_too(screen, fanout_worker):
    app, job = screen
    fanout_worker(app, answers=lambda request: "short" if "messages" in request else {"trial": True})
    task = job.submit(["a", "b"])
    assert (task.wait(60).succeeded, [item.result for item in task.items()]) == (2, ["short"] * 2)
