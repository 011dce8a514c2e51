"""How a run ends while some of its calls are still under way."""

import asyncio
import builtins
import concurrent.futures
import logging
import time
from collections import Counter
from contextlib import suppress

import dramatiq
import pytest

from fanout_core import PermanentError
from fanout_core.runtime.run.scope import Scope
from tests.sharing.watching import outcome, wait_for_line
from tests.support.postgres import query
from tests.support.waiting import wait_until


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("kind", ["async", "thread", "thread in a TaskGroup"])
def test_a_step_is_paid_for_once_though_its_sibling_raises(app, start, kind):
    paid, raised = Counter(), set()

    @app.job("pages", backoff=0)
    async def pages(item, ctx):
        async def pay():
            paid[item.key] += 1
            await until(lambda: item.key in raised)
            await asyncio.sleep(0.05)

        async def sibling():
            await until(lambda: paid[item.key])
            if ctx.attempt == 1:
                raised.add(item.key)
                raise ConnectionError

        step = ctx.astep("a", pay if kind == "async" else lambda: asyncio.run(pay()))
        if kind == "thread in a TaskGroup":
            async with asyncio.TaskGroup() as group:
                group.create_task(step)
                group.create_task(sibling())
        else:
            await asyncio.gather(step, sibling())

    start()
    assert outcome(pages.submit(range(30)).wait(30)) == ("completed", 30, 0, 0)
    assert paid.total() == 30


@pytest.mark.parametrize("timed_out", [False, True])
def test_a_step_waits_out_a_fault_in_the_schema(app, url, start, timed_out):
    query(url, "CREATE SEQUENCE refusals")
    query(url, "ALTER TABLE fanout.step ADD CONSTRAINT broken CHECK (nextval('public.refusals') < 0)")
    paid = []

    def wait_for_refusals(count):
        wait_until(lambda: query(url, "SELECT last_value FROM refusals")[0][0] >= count)

    @app.job("pays", timeout=0.5 if timed_out else 60, backoff=0)
    async def pays(item, ctx):
        def pay():
            paid.append(ctx.attempt)
            wait_until(lambda: ctx.cancelled or not timed_out)
            return "paid"

        try:
            return await ctx.astep("a", pay)
        except asyncio.CancelledError:
            await asyncio.to_thread(wait_for_refusals, 2)
            raise

    start()
    task = pays.submit([0])
    wait_for_refusals(4)
    query(url, "ALTER TABLE fanout.step DROP CONSTRAINT broken")
    task.wait(30)
    record = next(task.items())
    assert (record.result, record.attempts, paid) == ("paid", 1 + timed_out, [1])


def test_a_step_is_paid_for_once_though_the_error_beside_it_cannot_be_logged(app, start, monkeypatch):
    paid, refused = [], []

    def refuse(record):
        refused.append(record)
        raise ValueError("I/O operation on closed file")

    monkeypatch.setattr(logging.getLogger("fanout_core.runtime.run.outcome"), "filters", [refuse])

    @app.job("pages", backoff=0)
    async def pages(item, ctx):
        async def pay():
            paid.append(ctx.attempt)
            await until(lambda: refused)
            await asyncio.sleep(0.2)

        async def sibling():
            await until(lambda: paid)
            if ctx.attempt == 1:
                raise ConnectionError

        await asyncio.gather(ctx.astep("a", pay), sibling())

    start()
    assert (pages.submit([0]).wait(30).succeeded, paid) == (1, [1])


@pytest.mark.parametrize("kind", ["async", "thread"])
def test_a_step_on_an_event_loop_that_has_stopped_is_waited_for_only_if_it_can_finish(app, start, kind):
    paid, loops = [], []

    @app.job("pages", backoff=0)
    def pages(item, ctx):
        async def pay():
            paid.append(ctx.attempt)
            await asyncio.sleep(0.2)

        async def sibling():
            await until(lambda: paid)
            if ctx.attempt == 1:
                raise ConnectionError

        async def both():
            await asyncio.gather(ctx.astep("a", pay if kind == "async" else lambda: asyncio.run(pay())), sibling())

        loops.append(loop := asyncio.new_event_loop())
        loop.run_until_complete(both())

    start()
    assert pages.submit([0]).wait(10).succeeded == 1
    assert paid == ([1, 2] if kind == "async" else [1])
    for loop in loops:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()


@pytest.mark.slow
def test_a_fallback_for_a_hung_thread_counts_and_the_thread_costs_only_its_process(fleet):
    worker = fleet.worker()
    [process] = worker.children()
    task = fleet.client.submit("gives_up", [0])
    assert outcome(task.wait(30)) == ("completed", 1, 0, 0)

    # Its permit is the only one, and comes back when the process is replaced.
    assert outcome(fleet.client.submit("gives_up", [None]).wait(30)) == ("completed", 1, 0, 0)
    assert worker.children() != [process]
    assert [(record.result, record.attempts) for record in task.items()] == [("fallback", 1)]
    assert len(fleet.notes("start", task)) == 1


def test_a_permanent_error_beside_a_slow_step_fails_once_with_that_error(app, start):
    app.limit("api", concurrency=1)
    runs = []

    @app.job("pages", timeout=0.5, backoff=0)
    async def pages(item, ctx):
        async def slow():
            runs.append(ctx.attempt)
            await asyncio.Event().wait()

        async def corrupt():
            await until(lambda: runs)
            raise PermanentError("corrupt")

        async with ctx.limit("api"):
            await asyncio.gather(ctx.astep("slow", slow), corrupt())

    start()
    task = pages.submit([0])
    task.wait(30)
    assert (next(task.items()).error, runs) == ("corrupt", [1])
    wait_for_line(app, running=0, waiting=0)


def test_clean_up_after_a_timeout_can_take_the_limit_again(app, start):
    app.queue("default", concurrency=None)
    app.limit("api", concurrency=60, patience=0)
    began, cleaned = [], []

    # So many timeouts are an outage, and the clean-ups then wait one backoff for the first probe.
    @app.job("upload", timeout=0.2, retries=0, backoff=0.05)
    def upload(item, ctx):
        with ctx.limit("api"):
            pass
        try:
            with ctx.limit("api"):
                began.append(item.key)
                while True:
                    time.sleep(0.001)
        finally:
            with ctx.limit("api"):
                cleaned.append(item.key)

    start(threads=20)
    assert upload.submit(range(60)).wait(60).failed == 60
    assert began and set(cleaned) >= set(began)


def test_an_async_handler_that_times_out_in_a_limits_line_is_stopped_only_once(app, start, monkeypatch):
    call_off = Scope._stop_waiting
    # The thread that keeps time is held up, as on a busy machine.
    monkeypatch.setattr(Scope, "_stop_waiting", lambda scope: (call_off(scope), time.sleep(0.05)))
    app.limit("held", concurrency=2)
    app.limit("api", rate="1/hour")
    cleaned = []

    @app.job("upload", timeout=0.2, retries=0)
    async def upload(item, ctx):
        async def keep_the_clock_running():
            async with ctx.limit("held"):
                await asyncio.Event().wait()

        beside = asyncio.create_task(keep_the_clock_running())
        try:
            while True:
                async with ctx.limit("api"):
                    pass
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(beside.cancel())

    start()
    assert upload.submit(range(2)).wait(30).failed == 2
    assert len(cleaned) == 2


@pytest.mark.parametrize("through", ["a task", "a step", "a step on a thread"])
def test_a_task_made_inside_a_block_may_take_that_limit_once_the_block_has_closed(app, start, through):
    app.limit("api", concurrency=1)

    @app.job("later", retries=0)
    async def later(item, ctx):
        async def call():
            async with ctx.limit("api"):
                return "called"

        def blocking():
            with ctx.limit("api"):
                return "called"

        async with ctx.limit("api"):
            made = call() if through == "a task" else ctx.astep("call", call if through == "a step" else blocking)
            task = asyncio.create_task(made)
        return await task

    start()
    task = later.submit([0])
    task.wait(30)
    assert [(record.result, record.error) for record in task.items()] == [("called", None)]


def test_a_thread_that_begins_as_its_block_fails_still_uses_the_permit(app, start):
    app.limit("api", concurrency=1)
    inside, peaks = set(), []

    @app.job("eager", retries=0)
    async def eager(item, ctx):
        def call():
            inside.add(item.key)
            time.sleep(0.1)
            peaks.append(len(inside))
            inside.remove(item.key)

        failed = asyncio.get_running_loop().create_future()
        failed.set_exception(ValueError("bad"))
        async with ctx.limit("api"):
            await asyncio.gather(asyncio.to_thread(call), failed)

    start()
    assert eager.submit(range(4)).wait(30).failed == 4
    wait_for_line(app, running=0, waiting=0)
    assert peaks == [1] * 4


def every_exception():
    kinds = [each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, BaseException)]
    kinds += [asyncio.CancelledError, asyncio.InvalidStateError]
    kinds += [concurrent.futures.CancelledError, concurrent.futures.InvalidStateError]
    for kind in dict.fromkeys(kinds):
        with suppress(TypeError):  # Groups and Unicode errors need other arguments.
            yield kind("from the step")


@pytest.mark.parametrize("kind", ["step", "astep", "astep on a thread"])
def test_any_exception_from_a_step_ends_its_item_with_that_error(app, start, kind):
    errors = list(every_exception())

    def fail(item):
        raise errors[item.data]

    async def handler(item, ctx):
        async def afail():
            fail(item)

        await ctx.astep("call", afail if kind == "astep" else lambda: fail(item))

    def plain(item, ctx):
        ctx.step("call", lambda: fail(item))

    job = app.job("raises", retries=0)(plain if kind == "step" else handler)
    start()
    task = job.submit(range(len(errors)))
    task.wait(30)
    # Python itself turns a StopIteration that leaves a coroutine into a RuntimeError that names it.
    assert [
        error for error, record in zip(errors, task.items(), strict=True) if type(error).__name__ not in record.error
    ] == []


def test_middleware_sees_the_handlers_exception(app, start):
    seen, error = [], ConnectionError("down")

    class Watcher(dramatiq.Middleware):
        def after_process_message(self, broker, message, *, result=None, exception=None):
            if message.actor_name == "flaky.child":
                seen.append(exception)

    @app.job("flaky", backoff=0)
    def flaky(item, ctx):
        if ctx.attempt == 1:
            raise error

    app.broker.add_middleware(Watcher())
    start()
    assert flaky.submit([0]).wait(30).succeeded == 1
    assert seen == [error, None]
