"""Each SDK and framework, given a provider's client, waits out trouble, replays, and is priced rightly."""

import json
from functools import partial
from itertools import count

import pytest
from pydantic import BaseModel

from tests.support.vendor import KEY, MODEL, PRICES, refusal


class Numbered(BaseModel):
    n: int


def user(prompt):
    return [{"role": "user", "content": prompt}]


def number(text):
    return json.loads(text)["n"]


def openai_clients(llm, url):
    from openai import AsyncOpenAI, OpenAI

    address = {"base_url": f"{url}/v1", "api_key": KEY}
    return OpenAI(http_client=llm.client(), **address), AsyncOpenAI(http_client=llm.async_client(), **address)


def openai(llm, url):
    plain, aio = openai_clients(llm, url)

    async def streamed(prompt):
        async with aio.responses.stream(model=MODEL, input=prompt, text_format=Numbered) as stream:
            return (await stream.get_final_response()).output_parsed.n

    def parsed(prompt):
        answer = plain.chat.completions.parse(model=MODEL, messages=user(prompt), response_format=Numbered)
        return answer.choices[0].message.parsed.n

    return parsed, streamed


def anthropic(llm, url):
    from anthropic import Anthropic, AsyncAnthropic

    plain = Anthropic(http_client=llm.client(), base_url=url, api_key=KEY)
    aio = AsyncAnthropic(http_client=llm.async_client(), base_url=url, api_key=KEY)
    options = {"model": MODEL, "max_tokens": 1000}

    async def streamed(prompt):
        async with aio.messages.stream(messages=user(prompt), **options) as stream:
            return number(await stream.get_final_text())

    return lambda prompt: number(plain.messages.create(messages=user(prompt), **options).content[0].text), streamed


def google(llm, url):
    genai = pytest.importorskip("google.genai")
    options = {"base_url": url, "httpx_client": llm.client(), "httpx_async_client": llm.async_client()}
    client = genai.Client(api_key=KEY, vertexai=False, http_options=options | {"retry_options": {"attempts": 3}})

    async def streamed(prompt):
        chunks = await client.aio.models.generate_content_stream(model=MODEL, contents=prompt)
        return number("".join([chunk.text async for chunk in chunks]))

    return lambda prompt: number(client.models.generate_content(model=MODEL, contents=prompt).text), streamed


def instructor(llm, url):
    wrap = pytest.importorskip("instructor").from_openai
    plain, aio = (partial(wrap(each).create, model=MODEL, response_model=Numbered) for each in openai_clients(llm, url))

    async def ask(prompt):
        return (await aio(messages=user(prompt))).n

    return lambda prompt: plain(messages=user(prompt)).n, ask


def pydantic_ai(llm, url):
    agents = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{url}/v1", api_key=KEY, http_client=llm.async_client())
    agent = agents.Agent(OpenAIChatModel(MODEL, provider=provider), output_type=Numbered)

    async def ask(prompt):
        return (await agent.run(prompt)).output.n

    return lambda prompt: agent.run_sync(prompt).output.n, ask


def langchain(llm, url):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(
        model=MODEL, base_url=f"{url}/v1", api_key=KEY, http_client=llm.client(), http_async_client=llm.async_client()
    )

    async def ask(prompt):
        return (await chat.with_structured_output(Numbered).ainvoke(prompt)).n

    return lambda prompt: number(chat.batch([prompt])[0].content), ask


SLOW = [pytest.param(sdk, marks=pytest.mark.slow) for sdk in (google, instructor, pydantic_ai, langchain)]


@pytest.mark.parametrize("way", ["sync", "async"])
@pytest.mark.parametrize("sdk", [openai, anthropic, *SLOW])
def test_it_pays_once_through_throttling_an_outage_a_bad_answer_and_a_retry(app, vendor, monkeypatch, sdk, way):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    ask, aask = sdk(app.provider("llm", prices=PRICES), vendor.url)
    requests, failed = count(), set()
    troubles = {1: refusal(429, retry_after_ms="1"), 2: refusal(503), 3: refusal(503), 4: refusal(500), 8: {"m": 1}}
    vendor.instead = lambda asked: troubles.get(next(requests))

    def fail_once(item, answers):
        if item.key not in failed:
            failed.add(item.key)
            raise ConnectionError
        return answers

    def plain(item, ctx):
        return fail_once(item, [ask(f"Q:{item.data} {part}") for part in "abc"])

    async def coroutine(item, ctx):
        return fail_once(item, [await aask(f"Q:{item.data} {part}") for part in "abc"])

    job = app.job("three", backoff=0.001)(plain if way == "sync" else coroutine)
    task = job.run(range(3), progress=False)
    assert [item.error for item in task.items()] == [None] * 3
    assert (len(vendor.answered), task.status().spent) == (10, vendor.bill)
    assert len({n for item in task.items() for n in item.result}) == 9
