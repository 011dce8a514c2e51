"""What a step gives back is the right value, and what it has paid for is not paid for again."""

import asyncio
import json
import threading
from collections import Counter

import dramatiq
import pytest

from fanout_core import Item
from fanout_core.model.errors import Misuse
from fanout_core.store.run import steps
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing import call_handler
from tests.support.waiting import wait_until


def only_item(app, job, data=None):
    with inline_worker(app):
        task = job.submit([data])
        task.wait(60)
    return task.item("0")


def in_a_loop(item, ctx):
    return [ctx.step("ask", lambda letter=letter: letter) for letter in "ABC"]


def caught(item, ctx):
    answers = []
    for letter in "ABC":
        try:
            answers.append(ctx.step("ask", lambda letter=letter: letter))
        except Exception:
            answers.append(None)
    return answers


async def side_by_side(item, ctx):
    return await asyncio.gather(*(ctx.astep("ask", lambda letter=letter: letter) for letter in "ABC"))


def maps_in_a_loop(item, ctx):
    return [ctx.map("ask", "part", [letter]).item("0").result for letter in "ABC"]


async def maps_side_by_side(item, ctx):
    tasks = await asyncio.gather(*(ctx.amap("ask", "part", [letter]) for letter in "ABC"))
    return [task.item("0").result for task in tasks]


@pytest.mark.parametrize("handler", [in_a_loop, caught, side_by_side, maps_in_a_loop, maps_side_by_side])
def test_a_name_that_is_used_twice_with_no_key_fails_the_item_at_once(app, handler):
    app.job("part")(lambda item, ctx: item.data)
    job = app.job("twice", backoff=0)(handler)
    remedy = "its own name" if "maps" in handler.__name__ else "a `key`"
    item = only_item(app, job)
    assert (item.state, item.attempts) == ("failed", 1)
    assert "'ask' is used twice" in item.error
    assert remedy in item.error
    with pytest.raises(Misuse, match=remedy):
        call_handler(job)


def test_a_use_that_raised_may_be_tried_again(app):
    @app.job("again", retries=0)
    def again(item, ctx):
        for divisor in (0, 0, 2):
            try:
                return ctx.step("divide", lambda divisor=divisor: 8 // divisor)
            except ZeroDivisionError:
                continue

    assert only_item(app, again).result == call_handler(again).result == 4


def test_call_handler_and_a_worker_agree_on_steps_maps_and_sleeps_of_one_name(app):
    app.job("part")(lambda item, ctx: item.data * 2)

    @app.job("whole", retries=0)
    def whole(item, ctx):
        numbers = ctx.step("parts", lambda: [1, 2])
        keyed = ctx.step("parts", lambda: "keyed", key=1)
        ctx.sleep("parts", 0.01)
        return [keyed, [each.result for each in ctx.map("parts", "part", numbers).items()]]

    assert only_item(app, whole).result == call_handler(whole).result == ["keyed", [2, 4]]
    assert call_handler(whole, steps={"parts": [5]}).result == [[5], [10]]


@pytest.mark.parametrize("before_parsing", ["nothing", "a sleep"])
def test_a_cached_answer_that_its_item_cannot_parse_reaches_no_other_task(app, before_parsing):
    answers, calls = iter(["{broken", '{"n": 1}', '{"n": 2}']), []

    @app.job("parse", retries=1, backoff=0)
    def parse(item, ctx):
        raw = ctx.step("ask", lambda: calls.append(1) or next(answers), key=item.data, cache=3600)
        if before_parsing == "a sleep":
            ctx.sleep("nap", 0.01)
        return json.loads(raw)

    with inline_worker(app):
        first = parse.submit(["paper"])
        assert first.wait(60).failed == 1
        assert "the step 'ask' was replayed" in first.item("0").error
        assert "refresh" in first.item("0").error
        for _ in range(2):
            later = parse.submit(["paper"])
            later.wait(60)
            assert (later.item("0").result, len(calls)) == ({"n": 1}, 2)
        first.retry_failed(refresh=["ask"])
        first.wait(60)
    assert first.item("0").result == {"n": 2}


def test_a_value_stays_cached_when_a_provider_or_another_tasks_bug_fails_an_item(app):
    calls = []

    @app.job("parse", retries=0)
    def parse(item, ctx):
        text = ctx.step("parse", lambda: calls.append(1) or "text", key=item.data, cache=3600)
        if error := {"provider": ConnectionError, "bug": KeyError}.get(ctx.params["trouble"]):
            raise error
        return text

    with inline_worker(app):
        ends = [parse.submit(["paper"], params={"trouble": each}).wait(60) for each in ("provider", "bug", "none")]
    assert ([end.succeeded for end in ends], len(calls)) == ([0, 0, 1], 1)


def test_refreshing_a_step_renews_the_idempotency_key_inside_it_and_only_there(app):
    @app.job("keys")
    async def keys(item, ctx):
        async def key():
            return ctx.idempotency_key

        return [ctx.idempotency_key, await ctx.astep("a", key), await ctx.astep("b", lambda: ctx.idempotency_key)]

    seen = []
    with inline_worker(app):
        task = keys.submit([Item("k", 1)])
        for refresh in (["a"], ["a"], [], ["b"], None):
            task.wait(60)
            seen.append(task.item("k").result)
            if refresh is not None:
                task.redo(["k"], refresh=refresh)
    outside, a, b = zip(*seen, strict=True)
    assert set(outside) == {a[0]} == set(b[:4])
    assert [a.index(key) for key in a] == [0, 1, 2, 2, 2]
    assert b[4] not in {*a, *outside}


def test_replacing_an_items_data_renews_its_idempotency_key(app):
    job = app.job("keys")(lambda item, ctx: ctx.idempotency_key)
    with inline_worker(app):
        task = job.submit([Item("k", 1)])
        task.wait(60)
        before = task.item("k").result
        task.add([Item("k", 2)], changed="replace")
        assert task.wait(60).succeeded == 1
    assert task.item("k").result != before


def test_a_step_finishes_and_is_stored_when_a_sibling_in_its_task_group_raises(app):
    calls = Counter()

    @app.job("group", backoff=0)
    async def group(item, ctx):
        began, cancelled = asyncio.Event(), asyncio.Event()

        async def pay():
            calls[item.key] += 1
            began.set()
            await cancelled.wait()
            return "paid"

        async def paying():
            try:
                return await ctx.astep("pay", pay)
            finally:
                cancelled.set()

        async def sibling():
            if ctx.attempt == 1:
                await began.wait()
                raise ValueError("once")
            cancelled.set()

        async with asyncio.TaskGroup() as tasks:
            paid = tasks.create_task(paying())
            tasks.create_task(sibling())
        return paid.result()

    with inline_worker(app):
        task = group.submit(range(10))
        assert task.wait(60).succeeded == 10
    assert [(item.result, item.attempts) for item in task.items()] == [("paid", 2)] * 10
    assert sum(calls.values()) == 10


@pytest.mark.parametrize("tries_again", [False, True])
def test_a_handlers_own_timeout_still_ends_a_step_that_hangs(app, tries_again):
    app.limit("one", concurrency=1)
    calls = []

    @app.job("hangs", backoff=0)
    async def hangs(item, ctx):
        began = asyncio.Event()

        async def call():
            async with ctx.limit("one"):
                calls.append(ctx.attempt)
                if len(calls) == 1:
                    timeout.reschedule(0)
                    await began.wait()
                return "answer"

        try:
            async with asyncio.timeout(None) as timeout:
                return await ctx.astep("call", call)
        except TimeoutError:
            if not tries_again:
                raise
            return await ctx.astep("call", call)

    assert only_item(app, hangs).result == "answer"
    assert calls == [1, 1 if tries_again else 2]


def stopped_midway(app, job, begun, go):
    """Stop a worker while each of four items is in its first call, and finish the task with another."""
    worker = dramatiq.Worker(app.broker, worker_threads=4, worker_timeout=20)
    worker.start()
    task = job.submit(range(4))
    wait_until(lambda: len(begun) == 4)
    app.broker.session.drain()
    go.set()
    worker.stop()
    calls_at_stop = len(begun)
    with inline_worker(app):
        assert task.wait(60).succeeded == 4
    assert [item.attempts for item in task.items()] == [1] * 4
    return calls_at_stop


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_worker_that_stops_hands_each_item_back_before_its_next_step(app, kind):
    calls, go = [], threading.Event()

    def call():
        calls.append(1)
        return go.wait(60)

    def plain(item, ctx):
        return [ctx.step("call", call, key=number) for number in range(20)]

    async def coroutine(item, ctx):
        return [await ctx.astep("call", call, key=number) for number in range(20)]

    job = app.job("many")(plain if kind == "sync" else coroutine)
    assert (stopped_midway(app, job, calls, go), len(calls)) == (4, 80)


def test_a_run_that_has_paid_outside_a_step_is_not_handed_back(app):
    app.limit("llm")
    calls, go = [], threading.Event()

    @app.job("unstored")
    def unstored(item, ctx):
        with ctx.limit("llm"):
            calls.append("unstored")
            go.wait(60)
        return ctx.step("next", lambda: calls.append("step"))

    assert (stopped_midway(app, unstored, calls, go), len(calls)) == (8, 8)


def test_a_cancelled_item_pays_for_no_further_step(app):
    calls = []

    @app.job("many")
    def many(item, ctx):
        return [ctx.step("call", lambda: calls.append(1) or wait_until(lambda: ctx.cancelled), key=n) for n in range(9)]

    with inline_worker(app):
        task = many.submit([1])
        wait_until(lambda: calls)
        task.cancel()
        assert (task.wait(60).cancelled, len(calls)) == (1, 1)


@pytest.mark.parametrize(("count", "size", "reads"), [(200, 100, 1), (4, 3_000_000, 3)])
def test_a_run_replays_its_steps_from_one_read_unless_they_are_huge(app, monkeypatch, count, size, reads):
    asked, load = [], steps.load
    monkeypatch.setattr(steps, "load", lambda db, wanted: asked.extend(wanted) or load(db, wanted))

    @app.job("replays", backoff=0)
    def replays(item, ctx):
        values = [ctx.step("part", lambda n=n: [n, ctx.attempt, "x" * size], key=n) for n in range(count)]
        if ctx.attempt == 1:
            raise ValueError("once")
        return [value[:2] for value in values] + [ctx.step("new", lambda: "new")]

    assert only_item(app, replays).result == [[n, 1] for n in range(count)] + ["new"]
    assert len(asked) == reads


@pytest.mark.parametrize("through", ["limit", "step"])
def test_a_call_that_was_called_off_leaves_no_hole_in_a_result(app, through):
    app.limit("llm")
    began = threading.Event()

    @app.job("swallows")
    async def swallows(item, ctx):
        async def call():
            async with ctx.limit("llm"):
                return "answer"

        began.set()
        await asyncio.to_thread(wait_until, lambda: ctx.cancelled)
        asking = call() if through == "limit" else ctx.astep("call", call)
        return [each for each in await asyncio.gather(asking, return_exceptions=True) if isinstance(each, str)]

    with inline_worker(app):
        task = swallows.submit([1])
        began.wait(60)
        task.cancel()
        assert (task.wait(60).succeeded, task.status().cancelled) == (0, 1)
