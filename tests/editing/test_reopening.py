"""A retry or a redo loses no result, hides no stop, and passes no sample or root."""

import json
from collections import Counter

import pytest

from fanout_core import Conflict, Item, PermanentError
from fanout_core.files import stream_results
from fanout_core.store.operation import task_workers
from fanout_core.store.run import managing
from tests.editing.support import counts, named
from tests.support.by_hand import HandWorker
from tests.watching.support import serving


def test_a_stopped_task_closes_as_it_did_while_other_items_never_ran(app, job, start):
    app.queue("default", concurrency=1)
    cancelled = job.submit(named("abc"))
    cancelled.cancel()
    start()
    failed = job.submit(named(["bad", *"abcdefgh"]), max_failed=0)
    for task in (cancelled, failed):
        before = task.wait(60)
        for edit in (lambda task: task.redo([next(task.items("cancelled")).key]), lambda task: task.add(named("z"))):
            assert edit(task) == 1
            after = task.wait(60)
            assert (after.state, after.error) == (before.state, before.error)
        assert after.succeeded == before.succeeded + 2
        task.redo([record.key for record in task.items("cancelled")])
        assert (task.wait(60).state, task.status().error) == ("completed", None)
    assert before.state == "failed" and "max_failed=0" in before.error


def test_an_edit_does_not_hide_a_listing_that_failed(app, job, start):
    folder = []

    @job.items
    def listing(params):
        if not folder:
            raise PermanentError("the folder is gone")
        return named(folder)

    start()
    task = job.submit()
    task.wait(60)
    for edit in (lambda: task.add(named("z")), lambda: task.redo(["z"])):
        edit()
        assert (counts(task.wait(60)), task.status().error) == (("failed", 1, 1, 0, 0), "the folder is gone")
    folder.append("a")
    task.retry_failed()
    assert counts(task.wait(60)) == ("completed", 2, 2, 0, 0)


def test_the_earlier_result_outlives_a_redo_that_fails(app, start):
    answers = [{"size": 1}, PermanentError("no"), PermanentError("no"), PermanentError("no"), {"size": 2}]

    @app.job("work")
    def work(item, ctx):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    def export(format):
        return b"".join(stream_results(task.items, format)).decode("utf-8-sig").splitlines()

    start()
    task = work.submit([None])
    task.wait(60)
    for again in (lambda: task.redo(["0"]), lambda: task.redo(["0"]), task.retry_failed):
        again()
        assert task.wait(60).failed == 1
        assert (task.item("0").result, task.item("0").previous_result) == (None, {"size": 1})
    assert export("csv") == ["key,state,error,attempts,previous_result", '0,failed,no,1,"{""size"":1}"']
    assert json.loads(export("jsonl")[0])["previous_result"] == {"size": 1}
    with serving(app) as api:
        assert api.get(f"/tasks/{task.id}/items").json()["items"][0]["previous_result"] == {"size": 1}
    task.retry_failed()
    task.wait(60)
    assert export("csv") == ["key,state,size,error,attempts", "0,succeeded,2,,1"]


@pytest.mark.parametrize("stop", ["fail", "fail to list", "cancel", "cancel after the sample"])
def test_a_sample_holds_until_someone_resumes_the_task(app, fleet, stop):
    broken = [stop]

    def check(when, value=None):
        if when in broken:
            raise PermanentError("broken")
        return value

    work = app.job("work")(lambda item, ctx: check("fail"))
    work.items(lambda params: check("fail to list", range(30)))
    task = work.submit(None if stop == "fail to list" else range(30), sample=4, max_failed=1)
    if stop != "cancel":
        task.run(progress=False)
    task.cancel()
    broken.clear()
    task.retry_failed()
    status = task.run(progress=False).status()
    assert (counts(status), status.paused_by) == (("paused", 30, 4, 0, 0), "sample")
    task.resume()
    task.cancel()
    task.retry_failed()
    assert counts(task.run(progress=False).status()) == ("completed", 30, 30, 0, 0)


def test_a_redo_runs_an_item_outside_the_sample_of_a_cancelled_task(job, runs, fleet):
    task = job.submit(range(30), sample=4)
    task.cancel()
    task.redo(["1"])
    assert (counts(task.run(progress=False).status()), runs) == (("cancelled", 30, 1, 0, 29), {"1": 1})
    task.retry_failed()
    assert task.run(progress=False).status().paused_by == "sample"


@pytest.mark.parametrize("tried", [False, True])
@pytest.mark.parametrize("edit", ["add", "list again", "replace", "redo"])
def test_an_edit_of_a_cancelled_task_runs_no_more_than_its_sample(job, runs, fleet, edit, tried):
    keys = [str(number) for number in range(50)]
    job.items(lambda params: named(keys))
    task = job.submit(named(keys[:30]), sample=4)
    if tried:
        task.run(progress=False)
    task.cancel()
    some = [record.key for record in task.items("cancelled")][:20]
    if edit == "redo":
        task.redo(some)
    elif edit == "replace":
        task.add([Item(key, "other") for key in some], changed="replace")
    else:
        task.add(named(keys) if edit == "add" else None)
    status = task.run(progress=False).status()
    assert (status.paused_by, status.succeeded, runs.total()) == ("sample", 4, 4)
    task.resume()
    status = task.run(progress=False).status()
    assert (status.state, status.succeeded) == ("cancelled", 24 if tried else 20)


def test_a_retry_adds_nothing_to_a_sample_that_added_items_have_filled(app, job):
    worker = HandWorker(app)
    task = job.submit(range(30), sample=2)
    task.cancel()
    task.add(named("ab"))
    assert counts(task.run(progress=False).status()) == ("cancelled", 32, 2, 0, 30)
    task.retry_failed()
    [manager] = worker.settle_and_claim(free_threads=8)
    managing.dispatch(app.backend.db, int(task.id), manager.token)
    assert worker.settle_and_claim(free_threads=8) == []


def test_a_sample_that_ends_during_an_interrupt_holds(app, job, runs, fleet):
    worker = HandWorker(app)
    task = job.submit(range(30), sample=2)
    running = worker.settle_and_claim(free_threads=8)
    task_workers.interrupt(app.backend.db, int(task.id))
    worker.settle_and_claim(running)
    assert (counts(task.run(progress=False).status()), runs) == (("paused", 30, 2, 0, 0), {})


def test_a_subtask_runs_again_only_with_its_root_which_passes_a_refresh_on(app, start):
    asked = Counter()

    @app.job("part")
    def part(item, ctx):
        times = ctx.step("ask", lambda: asked.update([item.data]) or asked[item.data])
        if item.data == "odd" and times < 2:
            raise PermanentError("malformed")

    @app.job("whole")
    def whole(item, ctx):
        if ctx.map("parts", part, ["fine", "odd"]).status().failed:
            raise PermanentError("a part failed")

    part.items(list)
    start()
    task = whole.submit([1])
    task.wait(60)
    [subtask] = app.tasks(parent=task.id)
    before = subtask.status()
    edits = [lambda: subtask.redo(["0"]), lambda: subtask.add([1]), lambda: subtask.resume({"usd": 9})]
    for action in (subtask.retry_failed, subtask.resume, subtask.add, *edits):
        with pytest.raises(Conflict, match=f"its root, task {task.id}$"):
            action()
    assert subtask.status() == before
    task.retry_failed()
    assert task.wait(60).failed == 1
    task.retry_failed(refresh=["ask"])
    assert (task.wait(60).succeeded, asked) == (1, {"fine": 1, "odd": 2})


@pytest.mark.parametrize("door", ["python", "http", pytest.param("command", marks=pytest.mark.slow)])
def test_a_retry_and_a_rerun_refresh_only_the_named_steps(app, start, fleet, door):
    calls = Counter()

    @app.job("work")
    def work(item, ctx):
        for name in ("parse", "ask"):
            ctx.step(name, lambda name=name: calls.update([name + item.key]), key=item.data, cache=60)
        if calls["askb"] == 1 and item.key == "b":
            raise PermanentError("malformed")

    def refresh(action):
        if door == "python":
            (task.rerun if action == "rerun" else task.retry_failed)(refresh=["ask"])
        elif door == "command":
            assert fleet.run(action, task.id, "--refresh", "ask").returncode == 0
        else:
            with serving(app) as api:
                api.post(f"/tasks/{task.id}/{action}", json={"refresh": ["ask"]}).raise_for_status()

    start()
    task = work.submit(named("ab"), key="k")
    assert task.wait(60).failed == 1
    refresh("retry")
    assert (task.wait(60).succeeded, calls) == (2, {"parsea": 1, "parseb": 1, "aska": 1, "askb": 2})
    refresh("rerun")
    assert next(app.tasks()).wait(60).succeeded == 2
    assert calls == {"parsea": 1, "parseb": 1, "aska": 2, "askb": 3}
    with pytest.raises(Conflict, match="does not refresh"):
        task.rerun(key="k", refresh=["ask"])
