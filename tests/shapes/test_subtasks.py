"""A subtask is a task with a parent, which waits for it and then runs again."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

from fanout_core import Fanout, Item, PermanentError
from fanout_core.api import operating
from fanout_core.supervisor.inline import inline_worker
from fanout_core.upkeep import sweep
from tests.shapes.app import POINTS
from tests.shapes.trees import three_levels, tree
from tests.support.proxy import Proxy
from tests.support.results import results
from tests.support.waiting import wait_until


def test_three_levels_share_a_cap_of_one_and_one_thread(app, start):
    app.queue("default", concurrency=1)
    book = three_levels(app, lambda item, ctx: ctx.spend(usd=0.5) or sum(item.data), retries=0)
    start(threads=1)
    task = book.submit([Item("a", 10), Item("b", 20)], priority=7, group="acme")
    status = task.wait(60)
    assert (results(task), status.spent) == ([66, 126], {"usd": 6})
    assert [(item.attempts, item.spent) for item in task.items()] == [(1, {"usd": 3})] * 2
    assert list(app.tasks()) == [task]
    everything = [each.status() for each in tree(app, task)]
    assert {(each.priority, each.group, each.state) for each in everything} == {(7, "acme", "completed")}
    assert Counter(each.job for each in everything) == {"book": 1, "chapter": 2, "page": 4}
    [subtask] = task.item("b").subtasks
    assert (app.task(subtask).status().parent, app.task(subtask).status().parent_item) == (task.id, "b")


def test_a_parent_gets_a_subtask_that_is_empty_has_failures_lists_itself_or_is_large(app, start):
    @app.job("part")
    def part(item, ctx):
        if item.data == "bad":
            raise PermanentError("no")

    part.items(lambda params: range(params["n"]))
    part.on_finish(lambda task: "gathered")
    runs = Counter()

    @app.job("whole")
    async def whole(item, ctx):
        runs[item.key] += 1
        try:
            given = item.data if item.data != "large" else ["x" * 60_000] * 40
            tasks = await asyncio.gather(*(ctx.amap(name, part, given, {"n": 150}) for name in "ab"))
        except Exception:
            return "swallowed"
        return [(task.status().succeeded, task.status().failed, task.status().result) for task in tasks]

    start()
    task = whole.submit([[], ["bad", "good"], None, "large"])
    task.wait(60)
    assert results(task) == [[[*counts, "gathered"]] * 2 for counts in [(0, 0), (1, 1), (150, 0), (40, 0)]]
    assert (len(tree(app, task)), max(runs.values()) <= 3) == (9, True)


def test_a_subtask_that_closes_before_its_parent_has_parked(app, start):
    part = app.job("part")(lambda item, ctx: item.data)

    @app.job("whole")
    def whole(item, ctx):
        try:
            return results(ctx.map("parts", part, [1, 2]))
        except BaseException:
            wait_until(lambda: [sub.status().done for sub in app.tasks(parent=ctx.task_id)] == [True])
            return "caught"

    start()
    task = whole.submit([1])
    task.wait(60)
    assert results(task) == [[1, 2]]


def test_a_creation_whose_reply_is_lost_makes_one_subtask(url):
    with Proxy(url) as proxy, closing(Fanout(proxy.url)) as app:
        part = app.job("part")(lambda item, ctx: item.data)
        whole = app.job("whole")(lambda item, ctx: results(ctx.map("parts", part, [1, 2])))
        with inline_worker(app):
            lost = proxy.lose_reply_to(b"attach_subtask")
            task = whole.submit([1])
            task.wait(60)
            assert (lost.is_set(), results(task), len(tree(app, task))) == (True, [[1, 2]], 2)


@pytest.mark.slow
def test_kills_before_during_and_after_make_one_subtask_and_one_return(fleet):
    worker = fleet.worker(FANOUT_APP="tests.shapes.app:app")
    task = fleet.client.submit("whole", POINTS)
    assert task.wait(90).succeeded == 5
    assert results(task) == [[0, 1, 4]] * 5
    assert len(tree(fleet.client, task)) == 6
    assert sorted(note["point"] for note in fleet.notes("killed")) == sorted(POINTS)
    assert (len(worker.logs("process_died")), len(fleet.notes("returned"))) == (1, 5)


def test_the_sweeper_leaves_a_waiting_parent_alone_and_repairs_a_lost_wake(app, start, fleet):
    app.job("part", "other")(lambda item, ctx: None)
    whole = app.job("whole")(lambda item, ctx: ctx.map("parts", "part", [1]).status().succeeded)
    operating.set_queue(app, "other", 0)
    fleet.query("CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
    fleet.query(
        "CREATE TRIGGER lose BEFORE INSERT ON fanout.queue "
        "FOR EACH ROW WHEN (NEW.position = -4) EXECUTE FUNCTION lose()"
    )
    start()
    task = whole.submit([1])
    wait_until(lambda: fleet.query("SELECT 1 FROM fanout.parked"))
    fleet.query("UPDATE fanout.task SET progress_at = progress_at - interval '9 days'")
    assert sweep(app.backend.db).lines() == []
    operating.set_queue(app, "other", 1)
    tree(app, task)[1].wait(60)
    assert not task.status().done
    assert sweep(app.backend.db).restored_messages == 1
    task.wait(60)
    assert results(task) == [1]


@pytest.mark.slow
def test_open_subtasks_stay_bounded_and_give_their_root_no_extra_turns(app, start, fleet):
    fleet.query("CREATE OR REPLACE FUNCTION fanout.most_waiting() RETURNS integer LANGUAGE sql AS 'SELECT 20'")
    app.queue("default", concurrency=None)
    app.queue("parts", concurrency=1)
    order = []
    part = app.job("part", "parts")(lambda item, ctx: order.append(item.data))
    whole = app.job("whole")(lambda item, ctx: ctx.map("parts", part, ["tree"] * 3).status().succeeded)
    operating.set_queue(app, "parts", 0)
    start()
    task = whole.submit(range(200))
    wait_until(lambda: getattr(task.waiting(), "reason", None) == "subtasks" and not list(task.items("processing")))
    assert 20 <= len(tree(app, task)) - 1 <= 140
    assert sweep(app.backend.db).lines() == []
    flat = part.submit(["flat"] * 30)
    operating.set_queue(app, "parts", 1)
    flat.wait(60)
    assert order[:50].count("flat") >= 23
    task.pause()
    operating.set_queue(app, "parts", None)
    task.resume()
    task.wait(60)
    assert results(task) == [3] * 200


def test_misuse_gets_a_message_that_says_what_to_do(app, start):
    app.limit("api")
    part = app.job("part")(lambda item, ctx: None)

    def in_a_limit(ctx):
        with ctx.limit("api"):
            ctx.map("parts", part, [1])

    cases = {
        "inside a step's function, which would run again; move it": lambda ctx: ctx.step(
            "s", lambda: ctx.sleep("nap", 1)
        ),
        "inside a limit's block": in_a_limit,
        "unknown job 'nope'": lambda ctx: ctx.map("parts", "nope", [1]),
        "occurs twice": lambda ctx: ctx.map("parts", part, [Item("a"), Item("a")]),
        "seconds must be": lambda ctx: ctx.sleep("nap", -1),
    }
    job = app.job("wrong")(lambda item, ctx: cases[item.data](ctx))

    @app.job("endless")
    def endless(item, ctx):
        raise PermanentError(next(ctx.map("again", endless, [1]).items()).error)

    start()
    task, deep = job.submit(cases.keys()), endless.submit([1])
    assert [status.failed for status in app.wait([task, deep], 60)] == [5, 1]
    assert [(item.data in item.error, item.attempts) for item in task.items()] == [(True, 1)] * 5
    assert "nest at most 10 deep" in next(deep.items()).error


def test_a_script_runs_the_whole_tree(app):
    app.queue("pages")
    book = three_levels(app, lambda item, ctx: 1)
    assert results(book.run(range(5))) == [6] * 5
