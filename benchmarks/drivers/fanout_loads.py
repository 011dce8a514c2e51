"""Jobs that only some suites need. A deployment's `load` option adds one of them, named "load", to the app."""

import secrets
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.drivers.protocol import Result, option
from fanout_core import Context, Fanout, Item, ItemRecord, PermanentError


def provider_calls(app: Fanout) -> None:
    """The limit has no bounds. The job has the defaults, but for what the `job` option sets."""
    from benchmarks.drivers.calls import call

    app.limit("provider")

    @app.job("load", **option("job"))
    def load(item: Item, ctx: Context) -> Result:
        with ctx.limit("provider"):
            return call(ctx.params["url"], item.data)


def async_calls(app: Fanout) -> None:
    from benchmarks.drivers.calls import call_async

    app.queue("calls", concurrency=None, per_process=option("per_process"))

    @app.job("load", queue="calls")
    async def load(item: Item, ctx: Context) -> Result:
        return await call_async(ctx.params["url"], item.data)


def economy(app: Fanout) -> None:
    """Two calls in a row through the vendor's SDK. Random prompts keep Postgres from making them small."""
    import random

    vendor = option("vendor")
    url = vendor["url"] + "/v1" * (vendor["protocol"] == "openai")
    llm = app.provider("llm", prices=vendor["prices"], url=url, api_key=vendor["key"])
    if vendor["protocol"] == "openai":
        from openai import OpenAI

        create: Any = OpenAI(base_url=url, api_key=vendor["key"], http_client=llm.client()).chat.completions.create
    else:
        from anthropic import Anthropic

        create = Anthropic(base_url=url, api_key=vendor["key"], http_client=llm.client()).messages.create

    @app.job("load", queue="bench", backoff=1)
    def load(item: Item, ctx: Context) -> Result:
        text = random.Random(item.data).randbytes(option("prompt_bytes") // 2).hex()
        for turn in ("first", "second"):
            messages = [{"role": "user", "content": f"Q:{turn} {item.data}|{text}"}]
            answer = create(model=vendor["model"], max_tokens=200, messages=messages)
        said = answer.choices[0].message.content if vendor["protocol"] == "openai" else answer.content[0].text
        return {"n": int(said.split()[1])}


def sdk_calls(app: Fanout) -> None:
    """Each item makes as many calls as `calls` says, one after the other, through a provider with no bounds."""
    from benchmarks.drivers import chat

    app.queue("calls", concurrency=None, per_process=option("per_process"))
    llm = app.provider("llm")
    client = cache(lambda url: chat.async_client(url, llm.async_client()))

    @app.job("load", queue="calls")
    async def load(item: Item, ctx: Context) -> Result:
        calls = ctx.params.get("calls", 1)
        answers = [await chat.ask_async(client(ctx.params["url"]), item.data * calls + n) for n in range(calls)]
        return {"n": answers[0] // calls}


def timed_calls(app: Fanout) -> None:
    """One item makes calls with a plain client and with a provider's by turns, and returns the seconds of each."""
    from benchmarks.drivers import chat

    llm = app.provider("llm", concurrency=1_000, rate="1000000/second", tokens="1000000000/second")

    @app.job("load", queue="bench")
    def load(item: Item, ctx: Context) -> list[list[float]]:
        clients, seconds = [chat.client(ctx.params["url"], each) for each in (None, llm.client())], [[], []]
        for n in range(2 * item.data):
            began = time.perf_counter()
            chat.ask(clients[n % 2], n)
            seconds[n % 2].append(time.perf_counter() - began)
        return seconds


def limit_and_step(app: Fanout) -> None:
    """Both bounds are declared, so both are kept, and neither is ever reached."""
    app.limit("ample", concurrency=1_000, rate="1000000/second")

    @app.job("load", queue="bench")
    def load(item: Item, ctx: Context) -> Result:
        def call() -> Result:
            with ctx.limit("ample"):
                return {"n": item.data}

        return dict(ctx.step("call", call))


def waiters(app: Fanout) -> None:
    app.queue("waiting", concurrency=None)
    app.limit("slow", rate=f"1/{option('gap')}s")

    @app.job("load", queue="waiting")
    def load(item: Item, ctx: Context) -> Result:
        with ctx.limit("slow"):
            return {"n": item.data}


def large_values(app: Fanout) -> None:
    """An item's data is its number and any text. Its result has a text of `size` bytes that does not compress."""
    text = cache(lambda size: secrets.token_urlsafe(size)[:size])

    @app.job("load", queue="bench")
    def load(item: Item, ctx: Context) -> dict[str, object]:
        # A new string each time, as a parser's output would be.
        return {"n": item.data["n"], "text": text(ctx.params["size"]).encode().decode()}


def paid_calls(app: Fanout) -> None:
    """Each call costs a cent. It stands in a step that is cached for `cache` seconds, if the params give that."""
    app.queue("paid", concurrency=option("at_once"), per_process=option("at_once"))

    @app.job("load", queue="paid")
    def load(item: Item, ctx: Context) -> Result:
        def call() -> Result:
            time.sleep(ctx.params["seconds"])
            ctx.spend(usd=0.01)
            return {"n": item.data}

        return dict(ctx.step("call", call, key=item.data, cache=ctx.params.get("cache")))


def saved_rows(app: Fanout) -> None:
    """The suite makes the table."""
    from sqlalchemy import text

    insert = text("INSERT INTO saved VALUES (:task, :n)")

    @app.job("load", queue="bench")
    def load(item: Item, ctx: Context) -> Result:
        return {"n": item.data}

    @load.on_item
    def save(record: ItemRecord, connection: Any) -> None:
        connection.execute(insert, {"task": record.task_id, "n": record.result["n"]})


def parents(app: Fanout) -> None:
    """Each item maps as many instant children as `parts` says, on the same queue."""

    @app.job("load", queue="bench")
    def load(item: Item, ctx: Context) -> Result:
        parts = ctx.map("parts", "child", range(ctx.params["parts"]), {"seconds": 0})
        return {"n": item.data, "parts": parts.status().succeeded, "end": time.time()}


def sleepers(app: Fanout) -> None:
    @app.job("load", queue="bench")
    def load(item: Item, ctx: Context) -> None:
        ctx.sleep("day", 86_400)


def batches(app: Fanout) -> None:
    """A call that has the item `refused` fails as a whole. Each call adds a line to the file `calls`."""

    @app.job("load", queue="bench", batch=option("batch"))
    def load(items: list[Item], ctx: Context) -> list[Result]:
        with Path(ctx.params["calls"]).open("a") as calls:
            calls.write(f"{len(items)}\n")
        if any(item.data == ctx.params["refused"] for item in items):
            raise PermanentError("an input is too long")
        return [{"n": item.data} for item in items]


LOADS: dict[str, Callable[[Fanout], None]] = {
    load.__name__: load
    for load in (
        provider_calls,
        async_calls,
        sdk_calls,
        economy,
        timed_calls,
        limit_and_step,
        waiters,
        large_values,
        paid_calls,
        saved_rows,
        parents,
        sleepers,
        batches,
    )
}
