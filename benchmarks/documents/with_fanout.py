"""Fanout: a step for each paid call, and inside it the provider's two limits."""

from functools import partial

from benchmarks.documents import work
from fanout_core import Fanout

app = Fanout()
app.queue("documents", concurrency=None, per_process=work.AT_ONCE)
app.limit("requests", rate=f"{work.REQUESTS_A_MINUTE}/minute", burst=work.REQUESTS_AT_ONCE)
app.limit("tokens", rate=f"{work.TOKENS_A_MINUTE}/minute", burst=work.TOKENS_AT_ONCE)


@app.job("read", queue="documents", retries=work.RETRIES, backoff=work.FIRST_DELAY)
async def read(item, ctx):
    document = work.parse(item.data)

    async def ask(question):
        async with ctx.limit({"requests": 1, "tokens": document["tokens"]}):
            return await work.ask_async(document, question)

    answers = [await ctx.astep("ask", partial(ask, question), key=question) for question in work.QUESTIONS]
    return document | {"answers": answers}


def run(numbers):
    return [record.result for record in read.submit(numbers).items("succeeded", follow=True)]
