"""Fanout as shipped, through its public interface. `fanout worker` imports `app` from here."""

import time
from pathlib import Path
from typing import Any

from benchmarks.drivers.protocol import Driver, Outcome, Result, child, option
from fanout_core import Context, Fanout, Item

# Longer than any suite waits.
STALL_SECONDS = 600

app = Fanout()
app.queue("bench", concurrency=option("cap"))


def run_item(item: Item, ctx: Context) -> Result:
    return child(item.data, ctx.params["seconds"])


def call_under_limit(item: Item, ctx: Context) -> Result:
    with ctx.limit("api"):
        return {"n": item.data, "start": time.time()}


def stall_once(item: Item, ctx: Context) -> Result:
    """Leave a mark and stall on the first run; on the next, say when it began."""
    mark = Path(ctx.params["marks"], item.key)
    if not mark.exists():
        mark.touch()
        time.sleep(STALL_SECONDS)
    return {"n": item.data, "start": time.time()}


job = app.job("child", queue="bench")(run_item)
app.job("stall_once", queue="bench")(stall_once)

if option("rate"):
    app.limit("api", rate=f"{option('rate')}/second")
    job = app.job("limited", queue="bench")(call_under_limit)

for number in range(option("more_queues") or 0):
    app.queue(f"spare_{number}")
    app.job(f"spare_{number}", queue=f"spare_{number}")(run_item)


class FanoutDriver(Driver):
    def setup(self) -> None:
        app.migrate()

    def submit(self, items: int, seconds: float) -> Any:
        return job.submit(range(items), params={"seconds": seconds})

    def wait(self, task: Any) -> None:
        task.wait()

    def outcome(self, task: Any) -> Outcome:
        status = task.status()
        results = [item.result for item in task.items("succeeded")]
        closed = status.state == "completed" and status.succeeded == status.total == len(results)
        return {"closes": int(closed), "results": results}


if __name__ == "__main__":
    FanoutDriver().main()
