"""Queues with `per_process`, and waiters that block no other queue."""

import asyncio
import contextvars
import threading
import time

import dramatiq
import pytest

from fanout_core.api import operating
from tests.sharing.watching import outcome, queue, wait_for_line
from tests.support.waiting import wait_until

APP = "tests.limits.app:app"


@pytest.mark.slow
def test_2000_async_items_take_no_threads_and_a_drain_lets_them_finish(fleet):
    worker = fleet.worker(threads=2, FANOUT_APP=APP)
    task = fleet.client.submit("wide", range(2100), params={"gate": "go"})
    assert fleet.wait_for_notes("full")[0]["threads"] < 25
    wide = queue(fleet.client, "wide")
    # An autoscaler divides the demand by a pod's threads, so 2,100 items must ask for just over one process.
    assert (wide.running, wide.ready, wide.demand) == (2000, 100, 3)
    worker.process.terminate()
    wait_until(lambda: fleet.query("SELECT 1 FROM fanout.worker WHERE draining"))
    fleet.open("go")
    assert worker.wait() == 0
    assert outcome(task.status()) == ("processing", 2000, 0, 0)


@pytest.mark.slow
def test_an_item_that_kills_a_process_with_2000_in_flight_fails_alone_after_a_few_rounds(fleet):
    fleet.worker(FANOUT_APP=APP)
    task = fleet.client.submit("wide", ["killer", *range(1999)], params={"gate": "go"})
    fleet.wait_for_notes("kill")
    fleet.open("go")
    assert outcome(task.wait(150)) == ("completed", 1999, 1, 0)
    assert [item.data for item in task.items("failed")] == ["killer"]
    beside = [kill["beside"] for kill in fleet.notes("kill")]
    assert (beside[0], beside[-2:], len(beside) <= 7) == (1999, [0, 0], True), beside


@pytest.mark.slow
def test_timeouts_cancels_middleware_and_context_variables_hold_with_no_thread(app, start):
    app.queue("default", concurrency=None, per_process=500)
    variable, seen, threads, started = contextvars.ContextVar("variable", default=None), [], set(), []

    class Watching(dramatiq.Middleware):
        def after_process_message(self, broker, message, *, result=None, exception=None):
            if message.actor_name == "work.child":
                seen.append(type(exception).__name__)

    app.broker.add_middleware(Watching())

    @app.job("work", timeout=2, retries=0)
    async def work(item, ctx):
        threads.add(threading.current_thread())
        assert variable.get() is None
        variable.set(item.key)
        started.append(item.data)
        if item.data == "exit":
            raise SystemExit(3)
        while item.data == "hang" or (item.data == "watch" and not ctx.cancelled):
            await asyncio.sleep(0.05)
        return None if ctx.cancelled else await ctx.astep("echo", lambda: item.data)

    start(threads=1)
    task = work.submit(["hang", "exit", "fine"] * 100)
    assert outcome(task.wait(60)) == ("completed", 100, 200, 0)
    assert {item.error for item in task.items("failed")} == {"TimeoutError: timed out after 2 s", "SystemExit: 3"}
    assert sorted(seen) == ["NoneType"] * 100 + ["SystemExit"] * 100 + ["TimedOut"] * 100
    assert len(threads) == 1

    task = work.submit(["watch"] * 20)
    wait_until(lambda: started.count("watch") == 20)
    task.cancel()
    assert outcome(task.wait(60)) == ("cancelled", 20, 0, 0)


def test_per_process_bounds_plain_handlers_apart_from_the_threads(app, start, gate):
    app.queue("gpu", per_process=1)
    app.queue("many", concurrency=None, per_process=20)
    running, peaks = {"gpu": [], "many": [], "default": []}, {}

    def handler(item, ctx):
        running[item.data].append(1)
        peaks[item.data] = max(peaks.get(item.data, 0), len(running[item.data]))
        gate.wait()
        time.sleep(0.001)
        running[item.data].pop()

    jobs = {name: app.job(f"on_{name}", name)(handler) for name in running}
    start(threads=3)
    tasks = []
    for name, job in jobs.items():
        tasks.append(job.submit([name] * 100))
        wait_until(lambda name=name: name in peaks)  # A manager needs one of the threads, which the last job fills.
    wait_until(lambda: peaks == {"gpu": 1, "many": 20, "default": 3})
    gate.set()
    assert [status.succeeded for status in app.wait(tasks, 60)] == [100] * 3
    assert peaks == {"gpu": 1, "many": 20, "default": 3}


def test_waiters_keep_no_other_queue_from_running(app, start):
    app.queue("slow", concurrency=None)
    app.limit("api", concurrency=1)
    running, peak = [], [0]

    @app.job("waits", "slow")
    def waits(item, ctx):
        with ctx.limit("api"):
            pass

    @app.job("instant")
    def instant(item, ctx):
        running.append(1)
        peak[0] = max(peak[0], len(running))
        time.sleep(0.002)
        running.pop()

    operating.set_limit(app, "api", concurrency=0)
    start(threads=4)
    waiting = waits.submit(range(30))
    wait_for_line(app, running=0, waiting=4)
    assert instant.submit(range(200)).wait(30).succeeded == 200
    assert (queue(app, "slow").running, peak[0] <= 4) == (4, True)
    operating.reset_limit(app, "api")
    assert waiting.wait(30).succeeded == 30


def test_items_that_are_under_way_go_on_while_hundreds_of_others_begin(app, start):
    app.queue("default", concurrency=None, per_process=250)
    begun = []

    @app.job("work")
    async def work(item, ctx):
        begun.append(item.key)
        if len(begun) == 1:  # Until the whole claim has reached the loop.
            wait_until(lambda: len(app.broker.session.extra_runs._unfinished) == 250)
        for _ in range(3):
            await asyncio.sleep(0)
        return len(begun)

    task = work.submit(range(250))
    start()
    assert outcome(task.wait(60)) == ("completed", 250, 0, 0)
    assert min(item.result for item in task.items()) < 125
