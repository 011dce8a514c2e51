"""Whole programs, as a user writes them, with the real OpenAI client and a local provider."""

import json
import runpy
import sys
from collections import Counter

import pytest
from pydantic import BaseModel

from tests.support.fleet import ROOT
from tests.support.llm import MockLLM

DAY = ROOT / "examples" / "a_day.py"


@pytest.mark.slow
def test_a_day_pays_only_for_new_calls(url, tmp_path, monkeypatch, capsys):
    assert len(DAY.read_text().splitlines()) < 40
    for number in range(50):
        (tmp_path / f"{number:02}.txt").write_text(f"paper {number}")
    with MockLLM(model="gpt-6-luna") as llm:
        for name, value in {"OPENAI_BASE_URL": llm.url, "OPENAI_API_KEY": llm.key, "FANOUT_DATABASE_URL": url}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", [str(DAY), str(tmp_path)])
        day = runpy.run_path(str(DAY))
        try:
            calls = Counter(request.body["messages"][0]["content"] for request in llm.requests)
            assert list(calls.values()) == [30, 30 + 20 + 3]
            status = day["task"].status()
            [price] = {call.usd for call in day["task"].calls()}
            assert (status.succeeded, status.spent["usd"]) == (50, 53 * price) and price > 0
            day["task"].rerun().run()
            assert len(llm.requests) == calls.total()
        finally:
            day["app"].close()
            day["client"].close()
    printed = capsys.readouterr().out.splitlines()
    assert printed == [f"All would cost ${30 * price:.2f}", *(f"{number:02}.txt {{}}" for number in range(50))]


class Question(BaseModel):
    text: str


class Answer(BaseModel):
    size: int


def test_an_async_job_with_two_limits_typed_params_and_a_cached_model(app):
    from openai import AsyncOpenAI  # Here, since it is slow to import and every test process collects this file.

    app.queue("papers", concurrency=2000, per_process=1000)
    app.limit("llm", rate="50000/minute", pause_on=(401, 402))
    app.limit("tokens", rate="200000000/minute")
    shape = {"name": "answer", "schema": Answer.model_json_schema()}

    @app.job("papers", queue="papers", params=Question)
    async def papers(item, ctx):
        async def ask():
            async with ctx.limit({"llm": 1, "tokens": len(item.data)}) as grant:
                reply = await client.chat.completions.create(
                    model="mock",
                    messages=[{"role": "user", "content": f"{ctx.params.text}\n{item.data}"}],
                    response_format={"type": "json_schema", "json_schema": shape},
                )
                grant.correct("tokens", reply.usage.total_tokens)
                ctx.spend(usd=0.5, tokens=reply.usage.total_tokens)
                return Answer(**json.loads(reply.choices[0].message.content))

        return await ctx.astep("ask", ask, key=[ctx.params, item.data], cache=30 * 86400, returns=Answer)

    with MockLLM() as llm:
        client = AsyncOpenAI(base_url=llm.url, api_key=llm.key, max_retries=0)
        task = papers.run([f"size: {n}" for n in range(40)], params=Question(text="Sample size?"), sample=20)
        assert (len(llm.requests), task.status().projected) == (20, {"usd": 20, "tokens": 40 * 4200})
        task.resume(budget={"usd": 50})
        task.run()
        assert [record.result for record in task.items()] == [{"size": n} for n in range(40)]
        assert (task.rerun(sample=None).run().status().succeeded, len(llm.requests)) == (40, 40)
