"""The app that test workers run. Each item's data is a script for its handler, and every run is logged to a file.

The environment shapes it: RUN_LOG (the log's path), CAP (of the queue `capped`; 10), TIMEOUT (of the job `hasty`; 1),
CONCURRENCY and RATE (of the limit `api`; 2 and none), and EXTRA_JOB (one more job, for telling workers apart).
"""

import json
import os
import time
from pathlib import Path

from fanout_core import Fanout, Item, PauseTask, PermanentError, RetryLater

app = Fanout()
app.queue("capped", concurrency=int(os.environ.get("CAP", 10)))
app.queue("open", concurrency=None)
app.limit("api", concurrency=int(os.environ.get("CONCURRENCY", 2)), rate=os.environ.get("RATE"))


def note(event, **fields):
    """Append one line to the run log, in a single write that a SIGKILL cannot split."""
    line = {"event": event, "at": time.monotonic(), "pid": os.getpid(), "worker": os.getppid(), **fields}
    descriptor = os.open(os.environ["RUN_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, json.dumps(line).encode() + b"\n")
    finally:
        os.close(descriptor)


def wait_at(gate):
    """Block until the test calls `fleet.open(gate)`."""
    while not Path(os.environ["RUN_LOG"]).with_name(f"gate-{gate}").exists():
        time.sleep(0.005)


def follow_script(item, ctx):
    """The keys of the item's data, if it is an object, say what to do. The result echoes the data."""
    script = item.data if isinstance(item.data, dict) else {}
    if "gate" in script:
        wait_at(script["gate"])
    time.sleep(script.get("sleep", 0))
    if "permanent" in script:
        raise PermanentError(script["permanent"])
    if ctx.attempt <= script.get("fail_times", 0):
        raise RuntimeError(f"attempt {ctx.attempt} went wrong")
    if "later" in script:
        raise RetryLater(script["later"])
    if "pause" in script:
        raise PauseTask(script["pause"])
    return {"echo": item.data}


def logged(body):
    """Wrap a handler so that the run log has its start and its end."""

    def handler(item, ctx):
        run = {"task": ctx.task_id, "key": item.key, "attempt": ctx.attempt}
        note("start", **run)
        try:
            return body(item, ctx)
        finally:
            note("end", **run)

    return handler


def list_items(params):
    """Yields `count` items with the data `data`. Before the item at `at`, it waits at `gate` or raises `error`."""
    note("list")
    for position in range(params["count"]):
        if position == params.get("at"):
            note("listing")
            if "error" in params:
                raise RuntimeError(params["error"])
            wait_at(params["gate"])
        yield Item(f"item-{position}", params.get("data"))


def summarise(task):
    status = task.status()
    note("finish", task=task.id, state=status.state)
    return {"state": status.state, "succeeded": status.succeeded}


def declare(name, queue, body=follow_script, **options):
    job = app.job(name, queue=queue, **{"backoff": 0.02, **options})(logged(body))
    job.items(list_items)
    job.on_finish(summarise)
    return job


capped = declare("capped", "capped")
uncapped = declare("uncapped", "open")
hasty = declare("hasty", "capped", timeout=float(os.environ.get("TIMEOUT", 1)), retries=1)
if "EXTRA_JOB" in os.environ:
    declare(os.environ["EXTRA_JOB"], "capped")
