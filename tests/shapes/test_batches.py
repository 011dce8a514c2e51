"""One call for several items, each of which keeps its own outcome."""

from collections import Counter
from decimal import Decimal

import numpy
import pytest

from fanout_core import Fanout, InvalidInput, PermanentError
from fanout_core.testing import ItemRun, call_handler
from tests.support.waiting import wait_until


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_one_bad_input_fails_alone_in_few_extra_calls(app, start, kind):
    app.queue("default", per_process=4 if kind == "async" else None)
    calls = []

    def embed(items, ctx):
        calls.append([item.data for item in items])
        assert {item.data // 10_000 for item in items} == {ctx.params["task"]}
        if any(item.data == 1234 for item in items):
            raise PermanentError("too long")
        ctx.spend(usd=1)
        return numpy.array([[item.data] for item in items])

    async def embed_async(items, ctx):
        return embed(items, ctx)

    job = app.job("embed", batch=50)(embed_async if kind == "async" else embed)
    start()
    task, other = job.submit(range(2000), params={"task": 0}), job.submit([10_000, 10_001], params={"task": 1})
    status, _ = app.wait([task, other], 60)
    assert (status.succeeded, [item.data for item in task.items("failed")]) == (1999, [1234])
    assert all(item.result == [item.data] and item.attempts == 1 for item in task.items("succeeded"))
    assert max(map(len, calls)) == 50
    assert len(calls) <= 60
    assert status.spent == {"usd": sum(1234 not in call for call in calls) - 1}
    assert [item.spent for item in other.items()] == [{"usd": Decimal("0.5")}] * 2


def test_each_item_has_its_own_outcome_and_retries(app, start):
    seen = Counter()

    @app.job("mixed", batch=10, retries=1, backoff=0)
    def mixed(items, ctx):
        seen.update(item.data for item in items)
        if seen["outage"] == 1:
            raise ConnectionError
        answers = {"bad": PermanentError("no"), "odd": object(), "always": ValueError("again")}
        return [
            answers.get(item.data, "ok") if (item.data, ctx.attempt) != ("flaky", 1) else OSError() for item in items
        ]

    start()
    task = mixed.submit(["good", "bad", "odd", "flaky", "always"])
    task.wait(60)
    assert [(item.state, item.attempts) for item in task.items()] == [
        ("succeeded", 1), ("failed", 1), ("failed", 1), ("succeeded", 2), ("failed", 2)
    ]  # fmt: skip
    assert task.item("4").error == "ValueError: again"
    task = mixed.submit(["outage", "good"])
    task.wait(60)
    assert [(item.result, item.attempts) for item in task.items()] == [("ok", 2)] * 2


def test_a_cap_counts_calls_and_a_budget_items(app, start, gate):
    app.queue("default", concurrency=2)
    sizes = []

    @app.job("slow", batch=30)
    def slow(items, ctx):
        sizes.append(len(items))
        gate.wait()
        ctx.spend(usd=len(items))
        return [None] * len(items)

    start()
    task = slow.submit(range(100))
    wait_until(lambda: getattr(task.waiting(), "reason", None) == "at_cap")
    assert len(list(task.items("processing"))) == 60
    gate.set()
    assert (task.wait(60).succeeded, sorted(sizes)) == (100, [10, 30, 30, 30])
    assert slow.submit(range(100), budget={"usd": 55}).wait(60, stop_on_pause=True).spent == {"usd": 55}


def test_a_handlers_mistake_fails_the_batch_at_once_with_a_clear_error(app, start):
    calls = []
    mistakes = {
        "it returned 3 for 4": lambda items, ctx: items[1:],
        "it returned NoneType, and not a list": lambda items, ctx: None,
        "has no steps": lambda items, ctx: ctx.step("s", list),
        "cannot be used in a batch's handler": lambda items, ctx: ctx.sleep("s", 1),
    }
    job = app.job("wrong", batch=4)(lambda items, ctx: calls.append(1) or mistakes[items[0].data](items, ctx))
    start()
    for text in mistakes:
        task = job.submit([text] * 4)
        task.wait(60)
        assert [text in item.error for item in task.items("failed")] == [True] * 4
    assert len(calls) == 4
    with pytest.raises(InvalidInput, match="batch must"):
        app.job("huge", batch=2049)


@pytest.mark.slow
def test_an_item_that_kills_or_hangs_its_process_fails_alone(fleet):
    # With nothing beside the hung batch, its process is killed at once, and not at the end of the grace.
    fleet.worker(FANOUT_APP="tests.shapes.app:app", FANOUT_GRACE=3600, threads=1)
    tasks = [fleet.client.submit("together", data) for data in (["a", "kills", "bad"], ["a", "hangs"])]
    fleet.client.wait(tasks, 120)
    assert [item.result for task in tasks for item in task.items()] == ["a", None, None, "a", None]
    assert "timed out" in tasks[1].item("1").error


def test_the_test_helpers_run_all_three_with_no_database():
    app, uploads = Fanout(), []

    @app.job("embed", batch=2)
    async def embed(items, ctx):
        if any(item.data == "refused" for item in items):
            raise PermanentError("no")
        ctx.spend(usd=len(items))
        return [len(item.data) or ValueError("empty") for item in items]

    embed.on_finish(lambda task, ctx: task.status().succeeded)

    @app.job("document")
    async def document(item, ctx):
        await ctx.astep("upload", lambda: uploads.append(1))
        await ctx.asleep("wait", 3600)
        parts = await ctx.amap("parts", "embed", (word for word in item.data))
        return [part.error or part.result for part in parts.items()], parts.status().result

    run = call_handler(document, ["ab", "refused", "abc"])
    assert (run.result, run.sleeps, run.spent, uploads) == ([[2, "no", 3], 2], [3600], {"usd": 2}, [1])
    assert run.subtasks[0].status().failed == 1
    first, second = call_handler(embed, ["a", ""]).result
    assert (first, type(second)) == (1, ValueError)

    @app.job("endless")
    def endless(item, ctx):
        [part] = ctx.map("again", endless, [1]).items()
        return part.error or part.result

    assert "nest at most 10 deep" in ItemRun(endless).call()
