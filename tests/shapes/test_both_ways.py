"""A handler gives the same under `call_handler` as on a worker. The former retries nothing, so no job here does."""

import asyncio
import re
from collections import Counter

import pytest

from fanout_core import Item, PermanentError, RetryLater
from fanout_core.model.encoding import describe
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing import ItemRun

CASES = {}
CALLS = Counter()


def case(function):
    """It takes the app's `job` decorator, and returns a handler."""
    CASES[function.__name__] = function
    return function


def account(task):
    """All that a parent can learn of its subtask."""
    status = task.status()
    names = ("state", "total", "succeeded", "failed", "cancelled", "error", "result", "finish_error", "params")
    return {name: getattr(status, name) for name in (*names, "parent_item")} | {
        "spent": amounts(status.spent),
        "items": [
            [
                each.key,
                each.position,
                each.data,
                each.state,
                each.result,
                each.error,
                each.attempts,
                amounts(each.spent),
            ]
            for each in task.items()
        ],
    }


def amounts(spent):
    return {name: f"{amount.normalize():f}" for name, amount in spent.items()}


def parent_of(job, items, params=None):
    return lambda item, ctx: account(ctx.map("parts", job, items() if callable(items) else items, params))


def echo(item, ctx):
    return item.data


@case
def values_that_json_changes(job):
    return lambda item, ctx: {1: (item.key, item.data), "step": ctx.step("s", lambda: {2: (3,)})}


@case
def a_result_that_is_not_json(job):
    return lambda item, ctx: object


@case
def a_step_and_a_map_of_one_name(job):
    part = job("part")(echo)
    return lambda item, ctx: [ctx.step("parts", lambda: "stored"), account(ctx.map("parts", part, [1]))]


@case
def a_step_used_twice(job):
    return lambda item, ctx: [ctx.step("s", lambda: 1), ctx.step("s", lambda: 2)]


@case
def spending_around_a_sleep(job):
    async def handler(item, ctx):
        await ctx.astep("order", lambda: ctx.spend(usd=0.1))
        await ctx.asleep("wait", 0.01)
        ctx.spend(usd=0.2, tokens=5)
        raise PermanentError("refused")

    return handler


@case
def parts_that_fail_in_each_way(job):
    @job("part")
    async def part(item, ctx):
        async def fail():
            raise KeyError("inside a group")

        await ctx.astep("pay", lambda: ctx.spend(usd=1))
        if item.data == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
        if item.data == "replayed":
            value = await ctx.astep("ask", lambda: "no number")
            await ctx.asleep("wait", 0.2)
            return int(value)
        return {"error": lambda: 1 / 0, "value": lambda: object, "param": lambda: ctx.params["absent"]}[item.data]()

    return parent_of(part, ["group", "error", "value", "param", "replayed"])


@case
def a_part_that_is_put_off(job):
    @job("part")
    def part(item, ctx):
        ctx.step("order", lambda: ctx.spend(usd=1))
        CALLS[item.key] += 1
        if CALLS[item.key] < 3:
            raise RetryLater(0.01)
        return "ready"

    return parent_of(part, [1, 2])


@case
def a_batch_that_one_item_spoils(job):
    @job("part", batch=5)
    def part(items, ctx):
        ctx.spend(usd=60)
        if any(item.data == 3 for item in items):
            raise PermanentError("spoilt")
        return [ValueError("its own") if item.data == 1 else len(items) for item in items]

    return parent_of(part, range(5))


@case
def a_batch_that_lacks_a_param(job):
    return parent_of(job("part", batch=4)(lambda items, ctx: ctx.spend(usd=4) or ctx.params["absent"]), range(4))


@case
def a_batch_with_too_few_results(job):
    return parent_of(job("part", batch=3)(lambda items, ctx: [1]), range(3))


@case
def a_frame_of_parts(job):
    pandas = pytest.importorskip("pandas")
    return parent_of(job("part")(echo), pandas.DataFrame({"size": [1, None]}, index=["a", "b"]))


@case
def parts_with_and_without_keys(job):
    return parent_of(job("part")(echo), lambda: (each for each in [Item("a", (1,)), "plain", Item(data={1: 2})]))


@case
def parts_with_one_key_twice(job):
    return parent_of(job("part")(echo), [Item("1", 0), 1])


@case
def no_parts(job):
    return parent_of(job("part")(echo), [])


@case
def no_parts_and_no_listing(job):
    return parent_of(job("part")(echo), None)


@case
def a_listing_and_an_on_finish(job):
    part = job("part")(lambda item, ctx: ctx.spend(usd=1) or [item.data, ctx.params["count"]])

    @part.items
    async def listing(params):
        for number in range(params["count"]):
            yield Item(f"n{number}", number)

    @part.on_finish
    def finish(task, ctx):
        ctx.spend(usd=10)
        return [task.status().succeeded, task.id == ctx.task_id, [each.result for each in task.items()]]

    return parent_of(part, None, {"count": 3})


@case
def a_listing_that_fails(job):
    @(part := job("part")(echo)).items
    def listing(params):
        yield 1
        raise PermanentError("no such folder")

    part.on_finish(lambda task: task.status().state)
    return parent_of(part, None)


@case
def a_listing_with_one_key_twice(job):
    (part := job("part")(echo)).items(lambda params: [Item("a", 1), Item("a", 2)])
    return parent_of(part, None)


@case
def an_on_finish_that_fails(job):
    (part := job("part", batch=2)(lambda items, ctx: [0] * len(items))).on_finish(lambda task: 1 / 0)
    return parent_of(part, [1, 2])


@case
def the_result_of_a_failed_part(job):
    part = job("part")(lambda item, ctx: 1 / item.data)
    return lambda item, ctx: [each.result for each in ctx.map("parts", part, [1, 0]).items()]


@case
def parts_of_parts(job):
    leaf = job("leaf")(lambda item, ctx: ctx.spend(usd=item.data))
    return parent_of(job("part")(parent_of(leaf, [1, 2])), ["a", "b"])


@pytest.mark.parametrize("name", CASES)
def test_a_handler_gives_the_same_with_no_database_as_on_a_worker(app, name):
    def job(name, **options):
        return app.job(name, retries=0, **options)

    def told(result, error, spent):
        return result, error and re.sub(r"subtask \d+", "subtask", error), amounts(spent)

    handler, item = job("handler")(CASES[name](job)), Item("key", ("data", 1))
    CALLS.clear()
    with inline_worker(app, 1):
        task = handler.submit([item])
        task.wait(30)
    [record] = task.items()

    CALLS.clear()
    run, error = ItemRun(handler, item), None
    try:
        run.call()
    except Exception as raised:
        error = describe(raised)
    assert told(run.result, error, run.spent) == told(record.result, record.error, record.spent)
    # Only a case that is about an error may end in one, or a slip in it would pass as agreement.
    assert (error is not None) == (name in FAILING), error


FAILING = {
    "a_result_that_is_not_json",
    "a_step_used_twice",
    "spending_around_a_sleep",
    "parts_with_one_key_twice",
    "no_parts_and_no_listing",
    "the_result_of_a_failed_part",
}
