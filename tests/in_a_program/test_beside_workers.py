"""A script's task runs the script's code, whatever the workers on its database have for that job."""

import time
from contextlib import closing

import pytest

from fanout_core import Fanout
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def declare(app, code):
    app.queue("default", concurrency=None)
    app.job("part", batch=2)(lambda items, ctx: [code] * len(items))

    @app.job("whole", backoff=0)
    def whole(item, ctx):
        if item.data % 10 == 1 and ctx.attempt == 1:
            raise ValueError("once")
        return [part.result for part in ctx.map("parts", "part", range(3)).items()] if item.data == 0 else code

    whole.items(lambda params: range(300 if code == "script" else 7))
    whole.on_finish(lambda task: code)
    return whole


@pytest.fixture
def job(url, app):
    """The script's job, beside a worker that has other code for it."""
    with closing(Fanout(url)) as deployed:
        declare(deployed, "worker")
        with inline_worker(deployed):
            yield declare(app, "script")


def codes(task):
    results = [item.result for item in task.items()]
    return {*results[0], *results[1:], task.status().result}


@pytest.mark.parametrize("items", [None, range(20)], ids=["listed", "given"])
def test_only_the_scripts_code_runs_its_task_and_its_rerun(job, items, capfd):
    task = job.run(items, progress=False)
    assert (task.status().succeeded, codes(task)) == (len(items or range(300)), {"script"})
    assert codes(task.rerun().run(progress=False)) == {"script"}
    assert "other workers serve" not in capfd.readouterr().err


def test_a_task_whose_script_has_gone_waits_until_someone_gives_it_to_the_workers(job, url):
    task = job.run(range(50), sample=1, progress=False)
    task.resume()
    assert job.submit([5]).wait(60).result == "worker"
    waiting = task.waiting()
    assert (waiting.reason, task.status().succeeded) == ("script", 1)
    assert f"fanout resume {task.id} --on-workers" in waiting.message
    assert query(url, "SELECT fanout.demand()") == [(0,)]

    task.resume(on_workers=True)
    assert task.wait(60).succeeded == 50
    assert [item.result for item in task.items()] == [["script"] * 3, *["worker"] * 49]


def test_waiting_knows_that_a_scripts_on_item_is_at_work(app):
    job, seen = app.job("kept")(lambda item, ctx: 1), []

    @job.on_item
    def keep(record, connection):
        task = app.task(record.task_id)
        wait_until(lambda: task.status().finishing)
        seen.append(task.waiting().reason)

    job.run([1], progress=False)
    assert seen == ["on_item"]


@pytest.mark.parametrize("cap", [1, 4])
def test_workers_with_a_backlog_leave_a_script_its_turn_under_the_cap(url, app, cap):
    app.queue("default", concurrency=cap)
    mine = app.job("mine")(lambda item, ctx: item.data)
    with closing(Fanout(url)) as deployed:
        deployed.queue("default", concurrency=cap)
        backlog = deployed.job("theirs")(lambda item, ctx: time.sleep(0.05)).submit(range(1000 * cap))
        with inline_worker(deployed):
            wait_until(lambda: backlog.status().succeeded)
            assert mine.run(range(20), progress=False).status().succeeded == 20
            assert backlog.status().succeeded < 500 * cap
            backlog.cancel()
