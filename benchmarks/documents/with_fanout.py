"""Fanout: a provider, and plain calls through its client."""

from benchmarks.documents import work
from fanout_core import Fanout

app = Fanout()
app.queue("documents", concurrency=None, per_process=work.AT_ONCE)
llm = app.provider("llm", rate=work.RATE, tokens=work.TOKENS, burst=work.REQUESTS_AT_ONCE)
client = work.async_client(llm.async_client())


@app.job("read", queue="documents", retries=work.RETRIES, backoff=work.FIRST_DELAY)
async def read(item, ctx):
    document = work.parse(item.data)
    return document | {"answers": [await work.ask_async(client, document, question) for question in work.QUESTIONS]}


def run(numbers):
    return [record.result for record in read.submit(numbers).items("succeeded", follow=True)]
