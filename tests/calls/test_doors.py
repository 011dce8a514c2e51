"""The record of calls by command and over HTTP."""

import asyncio
import io
import json
import pickle
from contextlib import nullcontext
from decimal import Decimal

import pytest
from rich.console import Console
from typer.testing import CliRunner

from fanout_core import NotFound, PermanentError
from fanout_core.api.results import calls
from fanout_core.cli import cli, display, options
from fanout_core.model import messages, money
from fanout_core.model.calls import Answer
from fanout_core.testing.answers import respond
from tests.support.vendor import MODEL, refusal
from tests.watching.support import BEARER, TOKEN, serving

PROMPTS = ["a 0", "a 1", "b 0", "b 1", "a part 0", "a part 1", "b part 0", "b part 1"]


@pytest.fixture
def tree(app, ask):
    part = app.job("part")(lambda item, ctx: ask(item.data))

    @app.job("work")
    def work(item, ctx):
        ask(f"{item.data} 0"), ask(f"{item.data} 1")
        ctx.map("parts", part, [f"{item.data} part {n}" for n in range(2)])

    return work.run(["a", "b"], threads=1, progress=False)


def prompts(found):
    return [call["request"]["messages"][0]["content"][2:] for call in found]


def pages(api, task, **query):
    while True:
        page = api.get(f"/tasks/{task.id}/calls", params=query).raise_for_status()
        yield page
        if (cursor := page.json()["next_cursor"]) is None:
            return
        query["cursor"] = cursor


def test_pages_and_the_export_hold_each_call_of_a_tree_once(app, tree, monkeypatch):
    def listed(**query):
        return [call for page in pages(api, tree, **query) for call in page.json()["calls"]]

    whole = [call.as_dict() for call in tree.calls()]
    assert sorted(prompts(whole)) == sorted(PROMPTS)
    with serving(app) as api:
        assert [prompts(listed(limit=limit)) for limit in (1, 3, 100)] == [prompts(whole)] * 3
        assert prompts(listed(key="1", limit=1)) == [each for each in PROMPTS if each[0] == "b"]
        for brief, call in zip(listed(bodies="none"), whole, strict=True):
            assert (brief["request"], brief["response"], brief["usd"]) == (None, None, "0.0034")
            [text] = next(pages(api, tree, cursor=brief["cursor"], limit=1, bodies="text")).json()["calls"]
            assert text["asked"] == [{"role": "user", "text": f"Q:{prompts([call])[0]}"}]
        monkeypatch.setattr(calls, "_MOST_READS", 2)
        assert prompts(listed()) == prompts(whole)

        export = api.get(f"/tasks/{tree.id}/calls/export")
        assert [json.loads(line) for line in export.text.splitlines()] == whole
        assert f"work-{tree.id}-calls.jsonl" in export.headers["content-disposition"]
        wrong = ["calls?key=c", "calls/export?key=c", "calls?cursor=x", "calls?cursor=WzFd"]
        assert [api.get(f"/tasks/{tree.id}/{path}").status_code for path in wrong] == [404, 404, 422, 422]

    async def of_item(key):
        return [call async for call in tree.aio.calls(key)]

    assert asyncio.run(of_item("0")) == tree.item("0").calls == pickle.loads(pickle.dumps(tree.item("0"))).calls
    with pytest.raises(NotFound):
        tree.calls("c")


@pytest.fixture
def tokens(monkeypatch):
    monkeypatch.setenv("FANOUT_API_TOKEN", f"writes-{TOKEN}")
    monkeypatch.setenv("FANOUT_READ_TOKEN", TOKEN)


def test_calls_need_a_token_that_may_read(tokens, app, tree):
    with serving(app) as api:
        for path in (f"/tasks/{tree.id}/calls", f"/tasks/{tree.id}/calls/export"):
            assert (api.get(path).status_code, api.get(path, headers=BEARER).status_code) == (401, 200)


@pytest.mark.slow
def test_large_calls_make_no_answer_large(app, ask, monkeypatch):
    task = app.job("work")(lambda item, ctx: [ask(f"{n} " + "word " * 200_000) for n in range(7)]).run(
        [1], progress=False
    )
    with serving(app) as api:
        assert [len(page.json()["calls"]) for page in pages(api, task)] == [3, 3, 1]
        assert [len(page.content) < 10_000 for page in pages(api, task, bodies="none")] == [True]
        monkeypatch.setattr(calls, "of_task", None)
        assert api.get(f"/tasks/{task.id}/item?key=0").json()["state"] == "succeeded"


def test_the_commands(app, url, vendor, ask, fleet, tmp_path, monkeypatch):
    vendor.instead = lambda asked: refusal(400, "no such thing") if "bad" in asked.prompt else "Fine \x1b[2J [red]"
    job = app.job("work")(lambda item, ctx: ask.text(item.data, MODEL if item.key == "0" else "unlisted"))
    task = job.run(["good", "other", "bad"], progress=False)
    assert [json.loads(line) for line in fleet.run("calls", task.id).stdout.splitlines()] == [
        call.as_dict() for call in task.calls()
    ]

    def shown(*arguments):
        monkeypatch.setattr(
            display, "stdout", Console(file=io.StringIO(), force_terminal=True, width=140, color_system=None)
        )
        assert CliRunner().invoke(cli, arguments, catch_exceptions=False).exit_code == 0
        return [" ".join(line.split()) for line in display.stdout.file.getvalue().splitlines()]

    monkeypatch.setattr(options, "open_app", lambda spec: nullcontext(app))
    _, _, good, other, bad = shown("calls", task.id)
    assert good.startswith(f"0 llm {MODEL} 1,200 0.0034") and good.endswith(r"Q:good Fine \x1b[2J [red]")
    assert "1,200 unknown" in other and bad.endswith("HTTP 400 Q:bad no such thing")
    *_, spent, call, how = shown("item", task.id, "1")
    assert spent == "spent 1,200 tokens, 1 call of unknown price"
    assert call.startswith("call llm, unlisted, 1,200 tokens, price unknown")
    assert how.endswith(f"fanout calls {task.id} --key 1")

    fleet.run("calls", task.id, "--key", "1", "--out", tmp_path / "one.jsonl")
    assert json.loads((tmp_path / "one.jsonl").read_text())["key"] == "1"
    assert CliRunner().invoke(cli, ["calls", task.id, "--out", str(tmp_path / "calls.csv")]).exit_code == 2


def test_unpriced_calls_come_after_the_dollars():
    spent = {"usd": Decimal(2), "unpriced_calls": Decimal(3), "tokens": Decimal(9)}
    assert money.describe(spent) == "9 tokens, 2 usd, 3 calls of unknown price"


PICTURE = {"type": "image_url", "image_url": {"url": "x"}}
REQUESTS = {
    "/chat/completions": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "What?"}, PICTURE]},
        ]
    },
    "/responses": {"instructions": "Be brief.", "input": "What?\n\n[image_url]"},
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": "user", "content": "What?\n\n[image_url]"}],
    },
    "/v1beta/models/m:streamGenerateContent": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "What?"}, PICTURE]}],
    },
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_each_protocols_bodies_are_read_as_messages(path, stream):
    def answered(answer, **more):
        response = respond(
            path if stream else path.replace("streamG", "g"), REQUESTS[path] | more | {"stream": stream}, answer
        )
        return [each.text for each in messages.answered(Answer(200, dict(response.headers), response.content).shown())]

    assert messages.asked(REQUESTS[path]) == [("system", "Be brief."), ("user", "What?\n\n[image_url]")]
    assert answered("A cat.") == ["A cat."]
    [called] = answered({"kind": "cat"}, tools=[{"name": "name_it"}])
    assert '"cat"' in called


@pytest.mark.parametrize(
    "body", [None, "text", 7, [1, None], {"choices": [3], "messages": {"role": []}, "input": [[1]]}]
)
def test_other_bodies_have_no_messages(body):
    assert messages.asked(body) == messages.answered(body) == []


def test_refreshing_a_provider_reaches_the_steps_that_called_it_and_no_others(app, ask):
    parsed = []

    @app.job("work", retries=0)
    def work(item, ctx):
        ctx.step("parse", lambda: parsed.append(1), key=1, cache=60)
        if (number := ctx.step("ask", lambda: ask("it"), key=1, cache=60)) == 1:
            raise PermanentError("not this one")
        return number

    task = work.run([1], progress=False)
    task.retry_failed(refresh=["llm"])
    assert task.run(progress=False).item("0").result == 2
    reruns = [task.rerun(refresh=names).run(progress=False).item("0").result for names in ([], ["llm"])]
    assert (reruns, parsed) == ([2, 3], [1])


def test_refreshing_a_provider_reaches_a_step_around_one_that_was_replayed(app, ask):
    errors = [PermanentError("not yet")]

    @app.job("work", retries=0)
    def work(item, ctx):
        def outer():
            number = ctx.step("inner", lambda: ask("it"))
            if errors:
                raise errors.pop()
            return number

        return ctx.step("outer", outer, key=1, cache=60)

    task = work.run([1], progress=False)
    task.retry_failed()
    assert task.run(progress=False).item("0").result == 1
    assert task.rerun(refresh=["llm"]).run(progress=False).item("0").result == 2


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_refreshing_a_provider_reaches_what_an_item_made_of_a_cached_answer(app, ask, inside_a_step):
    @app.job("work", retries=0)
    def work(item, ctx):
        def cached():
            return ctx.step("ask", lambda: ask("it"), key=1, cache=60)

        number = ctx.step("outer", cached) if inside_a_step else cached()
        ctx.step("later", lambda: None)
        if number == item.data:
            raise PermanentError("not this one")
        return number

    assert work.run([None], progress=False).item("0").result == 1
    task = work.run([1], progress=False)
    assert task.status().failed == 1
    task.retry_failed(refresh=["llm"])
    assert task.run(progress=False).item("0").result == 2
