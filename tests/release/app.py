"""An app that uses only what every release offers. Run as a program, it is a client that keeps the workers busy."""

import json
import os
import time
from pathlib import Path

from fanout_core import Fanout, PermanentError

app = Fanout()
app.queue("capped", concurrency=(CAP := 5))
app.queue("open", concurrency=None)
app.limit("api", concurrency=(CONCURRENCY := 3))
ITEMS = 20
STEPS = 5


def note(event, **fields):
    line = {"event": event, "at": time.monotonic(), "worker": os.getppid(), **fields}
    with Path(os.environ["RUN_LOG"]).open("ab", buffering=0) as log:
        log.write(json.dumps(line).encode() + b"\n")


@app.job("paid", queue="capped", backoff=0.01)
def paid(item, ctx):
    """Item 0 fails for good, and every fifth other one fails once after it has paid."""

    def pay():
        with ctx.limit("api"):
            note("call", task=ctx.task_id, key=item.key)
            time.sleep(0.005)
            note("called")
        return item.data * 2

    note("start")
    try:
        doubled = ctx.step("pay", pay)
        if item.data == 0:
            raise PermanentError("zero")
        if item.data % 5 == 0 and ctx.attempt == 1:
            raise RuntimeError("once more")
        return doubled
    finally:
        note("end")


paid.items(lambda params: range(ITEMS))
paid.on_finish(lambda task: note("finish", task=task.id))


@app.job("quick", queue="open")
def quick(item, ctx):
    return item.data * 2


def wait_at(gate):
    while not Path(os.environ["RUN_LOG"]).with_name(f"gate-{gate}").exists():
        time.sleep(0.02)


@app.job("long", queue="open")
def long(item, ctx):
    """Each of its calls lasts until the item's gate opens."""

    def pay(step):
        note("long_call", task=ctx.task_id, key=item.key, step=step)
        wait_at(item.data)
        return step

    return [ctx.step(f"call-{step}", lambda step=step: pay(step)) for step in range(STEPS)]


@long.items
def list_slowly(params):
    note("listing")
    wait_at("list")
    return ["call"]


@long.on_finish
def finish_slowly(task):
    note("long_finish", task=task.id)
    wait_at("finish")


if __name__ == "__main__":
    while True:
        note("submitted", task=paid.submit().id)
        note("submitted", task=quick.submit(range(ITEMS)).id)
        time.sleep(0.5)
