"""Jobs that call VENDOR with the real SDK, with traces on."""

import os

from openai import AsyncOpenAI, OpenAI

from tests.monitoring.traced_app import app
from tests.support.vendor import MODEL, PRICES

llm = app.provider("llm", prices=PRICES)
address = {"base_url": f"{os.environ['VENDOR']}/v1", "default_query": {"key": os.environ["QUERY_KEY"]}}
client = OpenAI(http_client=llm.client(), **address)
async_client = AsyncOpenAI(http_client=llm.async_client(), **address)


def request(item):
    return {"model": MODEL, "messages": [{"role": "user", "content": f"Q:{item.data}"}]}


@app.job("asks", queue="threads", retries=1, backoff=0)
def asks(item, ctx):
    answer = client.chat.completions.create(**request(item))
    if item.data == "cut off" or (item.data == "flaky" and ctx.attempt == 1):
        raise ConnectionError
    return answer.choices[0].message.content


@app.job("awaits", queue="loop")
async def awaits(item, ctx):
    return (await async_client.chat.completions.create(**request(item))).choices[0].message.content
