"""The app under chaos. Each item's data is a script, and each run writes what it did to the run log.

A run is named by its claim's token. Its result or error quotes that name, so every stored value leads back to one run.
"""

import asyncio
import json
import os
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from fanout_core import Fanout, Item, PauseTask, PermanentError, RetryLater
from fanout_core.model.errors import Interrupted, Parked, TimedOut
from fanout_core.runtime.claim import current_claim
from fanout_core.store.connection.database import patiently
from tests.chaos import economy
from tests.chaos.scripts import (
    ASKING,
    BATCH,
    CAPS,
    CONCURRENCY,
    GROUP_CAPS,
    PER_GROUP,
    PER_SECOND,
    PRICE,
    RETRIES,
    SAVED,
    TIMED,
    TIMEOUT,
    scripts,
)
from tests.support.vendor import KEY, MODEL, PRICES


class ScriptedError(Exception):
    """A transient error that a script asked for."""


class OutageError(ConnectionError):
    """The provider behind `scarce` is down."""


ENDINGS = {
    type(None): "returned",
    ScriptedError: "transient",
    OutageError: "outage",
    PermanentError: "permanent",
    RetryLater: "put off",
    PauseTask: "put off",
    Parked: "put off",
    TimedOut: "stopped",
    asyncio.CancelledError: "stopped",
    Interrupted: "interrupted",
    GeneratorExit: "interrupted",
}


@cache
def _run_log():
    return os.open(os.environ["RUN_LOG"], os.O_WRONLY | os.O_APPEND)


def _beside_the_log(name):
    return Path(os.environ["RUN_LOG"]).with_name(name)


def note(event, run, **fields):
    """One write, which a SIGKILL cannot split. The time is on the clock that Postgres reads too."""
    os.write(_run_log(), json.dumps({"event": event, "run": run, "at": time.time(), **fields}).encode() + b"\n")


def note_start(claim):
    # A SIGSTOP can fall between the worker's last look at its lease and this line, so that moment is logged too.
    admitted = time.time() - (time.monotonic() - current_claim.get().started_at)
    where = {"task": claim.task_id, "position": claim.position, "pid": os.getpid(), "worker": os.getpgid(0)}
    note("start", claim.token, attempt=claim.attempt, admitted=admitted, **where)


def note_end(claim, error):
    note("end", claim.token, ending=ENDINGS.get(type(error)) or repr(error))


@contextmanager
def logged_run():
    claim = current_claim.get()
    note_start(claim)
    try:
        yield claim
    except BaseException as error:
        note_end(claim, error)
        raise
    note_end(claim, None)


@contextmanager
def inside(limit, run, asked):
    note("enter", run, limit=limit, asked=asked)
    try:
        if limit in CONCURRENCY and _beside_the_log("outage").exists():
            raise OutageError(f"in run {run}")
        yield
    finally:
        note("leave", run)


def pay(script, ctx, run):
    """It comes before the call's wait, so that faults meet runs which have spent."""
    if "step" in script or "spend" in script:
        note("pay", run)
        ctx.spend(usd=PRICE)
        note("paid", run)


def call(script, ctx, run):
    if "limit" in script:
        asked = time.time()
        with ctx.limit(script["limit"]), inside(script["limit"], run, asked):
            pay(script, ctx, run)
            time.sleep(script["sleep"])
    else:
        pay(script, ctx, run)
        if "sleep" in script:
            time.sleep(script["sleep"])
    return run


async def call_async(script, ctx, run):
    if "limit" in script:
        asked = time.time()
        async with ctx.limit(script["limit"]):
            with inside(script["limit"], run, asked):
                pay(script, ctx, run)
                await asyncio.sleep(script["sleep"])
    else:
        pay(script, ctx, run)
        await asyncio.sleep(script.get("sleep", 0))
    return run


def past_step(ctx, run, value):
    note("step", run, value=value)
    ctx.log("past its step", run=run)


def compute(run):
    note("computed", run)
    return run


def subtask_of(script):
    params = script["map"]
    return "parts", params["job"], None if params["listed"] else scripts(params), params


def counts_of(task):
    # An outage of the database here would be the handler's own transient error, which is not what the run is about.
    status = patiently(task.status)
    return {"counts": [status.succeeded, status.failed, status.cancelled]}


def hangs(script, ctx):
    return "hangs" in script and ctx.attempt <= script["errors"]


def is_first_to_pause(ctx):
    try:
        _beside_the_log(f"paused-{ctx.task_id}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def conclude(script, ctx, claim):
    if "pause" in script and is_first_to_pause(ctx):
        raise PauseTask("scripted")
    if "later" in script and not claim.deferrals:
        raise RetryLater(0.3)
    if ctx.attempt <= script.get("errors", 0):
        raise ScriptedError(f"in run {claim.token}")
    if "permanent" in script:
        raise PermanentError(f"scripted, in run {claim.token}")
    return {"run": claim.token} | ({"edition": script["edition"]} if "edition" in script else {})


def follow_script(item, ctx):
    script = item.data
    with logged_run() as claim:
        if "step" in script:
            past_step(ctx, claim.token, ctx.step("call", partial(call, script, ctx, claim.token)))
        else:
            call(script, ctx, claim.token)
        if "cached" in script:
            value = ctx.step("shared", partial(compute, claim.token), key=script["cached"], cache=3600)
            note("cached", claim.token, value=value)
        if "nap" in script:
            ctx.sleep("nap", script["nap"])
        subtask = ctx.map(*subtask_of(script)) if "map" in script else None
        # Waiting out an outage of the database would outlast a short timeout.
        gathered = counts_of(subtask) if subtask and claim.queue_name not in TIMED else {}
        while hangs(script, ctx):
            time.sleep(0.05)
        return conclude(script, ctx, claim) | gathered


async def follow_script_async(item, ctx):
    script = item.data
    with logged_run() as claim:
        if "step" in script:
            past_step(ctx, claim.token, await ctx.astep("call", partial(call_async, script, ctx, claim.token)))
        else:
            await call_async(script, ctx, claim.token)
        if "nap" in script:
            await ctx.asleep("nap", script["nap"])
        if "map" in script:
            await ctx.amap(*subtask_of(script))
        if hangs(script, ctx):
            await asyncio.Event().wait()
        return conclude(script, ctx, claim)


def requests_of(script, claim):
    """Each run of an item asks the same. Only a header, which no answer depends on, tells the vendor whose it is."""
    for number in range(script["asks"]):
        prompt = f"Q:{claim.task_id} {claim.position} {number}"
        headers = {"authorization": f"Bearer {KEY}", "x-run": str(claim.token), "x-sleep": str(script["sleep"])}
        yield {
            "url": f"{os.environ['VENDOR_URL']}/v1/chat/completions",
            "json": {"model": MODEL, "messages": [{"role": "user", "content": prompt}]},
            "headers": headers | ({"x-bad": "once"} if script.get("bad") == number else {}),
        }


def read(response, run):
    try:
        note("answer", run, number=json.loads(response.json()["choices"][0]["message"]["content"])["n"])
    except json.JSONDecodeError as error:
        raise ScriptedError(f"in run {run}") from error


def ask(item, ctx):
    with logged_run() as claim:
        for request in requests_of(item.data, claim):
            read(client.post(**request), claim.token)
        return conclude(item.data, ctx, claim)


async def ask_async(item, ctx):
    with logged_run() as claim:
        for request in requests_of(item.data, claim):
            read(await async_client.post(**request), claim.token)
        return conclude(item.data, ctx, claim)


def follow_scripts(items, ctx):
    """Each item of a batch is a run of its own, and pays its share. One that `spoils` fails the whole call."""
    claims = current_claim.get().batch
    for claim in claims:
        note_start(claim)
        note("pay", claim.token)
    ctx.spend(usd=PRICE * len(items))
    for claim in claims:
        note("paid", claim.token)
    time.sleep(max(item.data.get("sleep", 0) for item in items))
    if len(items) > 1 and any("spoils" in item.data for item in items):
        for claim in claims:
            note("end", claim.token, ending="put off")
        raise PermanentError("one of them is spoilt")
    results = []
    for item, claim in zip(items, claims, strict=True):
        try:
            results.append(conclude(item.data, ctx, claim))
            note_end(claim, None)
        except Exception as error:
            results.append(error)
            note_end(claim, error)
    return results


def list_items(params):
    """Lingers at the end, by when a large listing is partly stored."""
    with logged_run() as claim:
        for position, script in enumerate(scripts(params, params["more"] * claim.actor_name.endswith(".relister"))):
            yield Item(str(position), script | {"listing": claim.token})
        time.sleep(params["linger"])


def save(record, connection):
    """The table has no unique key, so a second write would show."""
    row = (int(record.task_id), int(record.key), str(record.state), (record.result or {}).get("run"))
    connection.exec_driver_sql("INSERT INTO chaos.saved VALUES (%s, %s, %s, %s)", row)


def summarise(task, ctx):
    with logged_run() as claim:
        counts = counts_of(task)
        time.sleep(ctx.params["linger"] / 2)
        return {"run": claim.token} | counts


HANDLERS = {"async": follow_script_async, "batched": follow_scripts, "asking": ask, "awaiting": ask_async}

app = Fanout()
economy.declare(app)
llm = app.provider("llm", concurrency=sum(ASKING.values()) - 2, prices=PRICES)
client, async_client = llm.client(), llm.async_client()
for name, concurrency in PER_GROUP.items():
    app.limit(name, concurrency=concurrency, per_group=True)
for name, concurrency in CONCURRENCY.items():
    app.limit(name, concurrency=concurrency)
for name, rate in PER_SECOND.items():
    app.limit(name, rate=f"{rate}/second")
for name, cap in CAPS.items():
    app.queue(name, concurrency=cap, per_group=GROUP_CAPS.get(name), per_process=4 if name == "async" else None)
    options = {"timeout": TIMEOUT} if name in TIMED else {"batch": BATCH if name == "batched" else None}
    job = app.job(name, queue=name, retries=RETRIES, backoff=0.2, **options)(HANDLERS.get(name, follow_script))
    job.items(list_items)
    if name not in TIMED:
        job.on_finish(summarise)
    if name in SAVED:
        job.on_item(save)
