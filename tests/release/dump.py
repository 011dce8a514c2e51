"""Dumps the current schema with a task in every state: `python -m tests.release.dump`, when a revision is released.

It needs `pg_dump` on PATH. Use the oldest supported Postgres (FANOUT_TEST_POSTGRES_BIN), so that every server can
restore the file.
"""

import gzip
import os
import subprocess
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import dramatiq
import httpx2

from fanout_core import Fanout
from fanout_core.api import operating
from fanout_core.api.submission import scheduling, submitting, uploading
from fanout_core.api.submission.options import Options
from fanout_core.model.states import Outcome
from fanout_core.store.migration import schema
from fanout_core.store.run import managing
from fanout_core.store.task.spooling import batches
from fanout_core.supervisor.inline import inline_worker
from tests.support.batch_vendor import BatchVendor
from tests.support.by_hand import HandWorker
from tests.support.fleet import ROOT
from tests.support.postgres import query, throwaway_server
from tests.support.vendor import KEY, MODEL, PRICES
from tests.support.waiting import wait_until

DUMPS = Path(__file__).with_name("dumps")
UPLOADS = "/srv/dumped-uploads"  # What a dump has in place of the folder of uploads.


def declare(app):
    """The code that the dumped tasks were submitted to."""
    app.queue("kept", concurrency=50)

    @app.job("kept", queue="kept")
    def kept(item, ctx):
        return ctx.step("paid", lambda: "after")

    kept.items(lambda params: range(3))
    kept.on_finish(lambda task: task.status().succeeded)
    return kept, dramatiq.actor(lambda text: None, actor_name="single", queue_name="kept", broker=app.broker)


def declare_paid(app, answer):
    """The same for the tasks that revision 0002 added. A step that is paid for returns `answer`."""
    app.queue("paid", concurrency=1)
    app.limit("provider", rate="100/second")

    @app.job("paid", queue="paid", retries=0)
    def paid(item, ctx):
        def call():
            with ctx.limit("provider"):
                ctx.spend(usd=Decimal("0.25"))
                return answer

        if item.data == "corrupt":
            raise ValueError("corrupt")
        return ctx.step("call", call, key=item.data, cache=86400)

    @app.job("part", queue="paid")
    def part(item, ctx):
        first = ctx.step("first", lambda: answer)
        ctx.sleep("nap", 20)
        return [first, answer]

    @app.job("whole", queue="paid")
    def whole(item, ctx):
        return [each.result for each in ctx.map("parts", part, range(2)).items()]

    return paid, whole


def declare_filed(app, on_item):
    """The same for a job with uploads, an `on_item` and a schedule."""
    app.queue("paid", concurrency=1)

    @app.job("filed", queue="paid", retries=0, files=[".txt"])
    def filed(item, ctx):
        with ctx.file(item) as path:
            return path.read_text()

    filed.on_item(on_item)
    app.schedule("nightly", filed, cron="0 2 * * *", timezone="Asia/Shanghai", items=[])


def declare_asking(app, answer, url=None):
    """The same for the calls that revision 0003 added. Without a `url`, a call that is paid for returns `answer`."""
    app.queue("paid", concurrency=1)
    llm = app.provider("llm", prices=PRICES, url=url, api_key=KEY)
    body = {"choices": [{"message": {"content": answer}}], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
    stand_in = {} if url else {"transport": httpx2.MockTransport(lambda _: httpx2.Response(200, json=body))}
    client = llm.client(base_url=url or "http://127.0.0.1:9/v1", **stand_in)

    @app.job("asking", queue="paid", retries=0, backoff=0.05)
    def asking(item, ctx):
        def ask(question):
            request = {"model": MODEL, "messages": [{"role": "user", "content": f"Q:{question} {item.data}"}]}
            return client.post("/chat/completions", json=request).json()["choices"][0]["message"]["content"]

        first = ask("first")
        if item.data == answer:
            raise ConnectionError
        return {"first": first, "second": ask("second")}

    return asking


def check_schedules(app, day):
    """Check them as a worker would on that day of January 2020, two hours after the tick."""
    scheduling.run_due(app.backend, app.declared_schedules, datetime(2020, 1, day, 20, tzinfo=UTC))


def fill(app):
    job, single = declare(app)
    hand = HandWorker(app)

    def running(key):
        """A task of three items, the first succeeded, and the claims on the other two."""
        task = job.submit(["中文 \0", {"b": 1, "a": 2}, 10**30], key=key, params={"key": key})
        hand.dispatch()
        first, *rest = hand.settle_and_claim(free_threads=3)
        hand.settle_and_claim([first._replace(payload='"before"')])
        return task, *rest

    def finish():
        hand.settle_and_claim([claim._replace(payload='"before"') for claim in hand.settle_and_claim(free_threads=1)])

    _, second, third = running("completed")
    hand.settle_and_claim(
        [second._replace(payload='"before"'), third._replace(outcome=Outcome.FAILED, payload="corrupt")]
    )
    finish()

    job.submit(key="failed")
    hand.settle_and_claim(
        [claim._replace(outcome=Outcome.FAILED, payload="no folder") for claim in hand.settle_and_claim(free_threads=1)]
    )
    finish()

    task, *held = running("cancelled")
    task.cancel()
    hand.settle_and_claim([claim._replace(outcome=Outcome.RELEASED) for claim in held])
    finish()

    _, *held = running("finishing")
    hand.settle_and_claim([claim._replace(payload='"before"') for claim in held])
    hand.settle_and_claim(free_threads=1)

    task, *held = running("paused")
    task.pause()
    hand.settle_and_claim([claim._replace(outcome=Outcome.RELEASED) for claim in held])

    running("cancelling")[0].cancel()

    task = job.submit(key="listing")
    [manager] = hand.settle_and_claim(free_threads=1)
    managing.store_listed(hand.db, int(task.id), manager.token, next(batches(["stale"]))._replace(last=False))

    _, second, third = running("processing")
    hand.save_step(second, "paid", '"before"')
    hand.settle_and_claim([third._replace(outcome=Outcome.RETRY, payload="busy", delay=1)])

    job.submit([1, 2, 3], key="pending", budget={"usd": 1})  # With a budget, even a small task waits for its manager.
    single.send("hello")
    operating.set_queue(app, "kept", concurrency=7)


def fill_paid(app):
    paid, whole = declare_paid(app, "before")
    with inline_worker(app):
        paid.submit(["cached", "corrupt"], key="spent", group="customer").wait(60)
        paid.submit(range(3), key="sampled", sample=1, budget={"usd": 5}).wait(60, stop_on_pause=True)
        whole.submit([0], key="parent")
        wait_until(lambda: len(app.backend.db.rows("SELECT 1 FROM fanout.item WHERE sleeping")) == 2)


def fill_filed(app):
    declare_filed(app, lambda record, connection: 1 / 0)
    db = app.backend.db
    whole, partial = (uploading.begin(app.backend, "filed", [("a.txt", 3), ("中文.txt", 3)]) for _ in range(2))
    for upload, number, content in ((whole, 0, b"one"), (whole, 1, b"two"), (partial, 0, b"one")):
        uploading.receive(db, upload.id, number, [content])
    with inline_worker(app):
        for key in ("refused", "due"):
            items = uploading.items(db, whole.id, "filed")
            task = submitting.submit(app.backend, "filed", items, Options(key=key), upload=whole.id)
            task.wait(60)
    task.retry_failed()
    check_schedules(app, 1)
    check_schedules(app, 2)


def fill_asking(app):
    task = declare_asking(app, "before").submit(["good", "before"], key="asked")
    with inline_worker(app):
        task.wait(60)
    task.correct("0", {"second": "by hand"})


def fill_ordered(app):
    with closing(BatchVendor()) as shop:
        shop.held = lambda batch: True
        task = declare_asking(app, None, f"{shop.url}/v1").submit(range(2), key="ordered", economy=True)
        with inline_worker(app):
            wait_until(
                lambda: (waiting := task.waiting()) and sum(each.calls for each in waiting.batches if each.id) == 2
            )


if __name__ == "__main__":
    with (
        throwaway_server() as server,
        tempfile.TemporaryDirectory() as uploads,
        closing(Fanout(url := server.create_database())) as app,
    ):
        os.environ["FANOUT_UPLOADS"] = uploads
        app.migrate()
        for fill_other in (fill_asking, fill_ordered, fill_paid, fill_filed):
            with closing(Fanout(url)) as other:
                fill_other(other)
        fill(app)
        query(url, "UPDATE fanout.worker SET lease = '1 s', expires_at = now(), host = 'gone'")
        query(url, "UPDATE fanout.cache SET expires_at = '2200-01-01'")
        query(url, "UPDATE fanout.failed_run SET worker = 'gone'")
        options = ["--schema=fanout", "--inserts", "--no-owner", "--no-privileges"]
        text = subprocess.run(["pg_dump", *options, url], check=True, capture_output=True, text=True).stdout
    text = text.replace(str(ROOT), "/app").replace(uploads, UPLOADS)  # The first is in the tracebacks.
    statements = [line for line in text.splitlines() if not line.startswith(("\\", "-- Dumped", "SET transaction_"))]
    DUMPS.mkdir(exist_ok=True)
    (DUMPS / f"{schema.REVISION}.sql.gz").write_bytes(gzip.compress("\n".join(statements).encode(), mtime=0))
