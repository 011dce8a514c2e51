"""`on_pause` hears of each pause that a task makes by itself, and of no other."""

import threading

import pytest

from fanout_core import PauseTask
from fanout_core.store.operation import task_workers
from fanout_core.supervisor.inline import inline_worker
from tests.support.waiting import wait_until


class Refused(Exception):
    status_code = 401


REASONS = {"budget": "budget of 2 usd", "sample": "sample of 2", "key": "HTTP 401", "raised": "disk", "part": "disk"}


@pytest.mark.parametrize("cause", REASONS)
def test_it_is_called_once_with_the_paused_task(app, cause):
    app.limit("llm", pause_on=401)
    heard = []

    @app.job("paying")
    def paying(item, ctx):
        if cause == "part" and item.data != "part":
            return ctx.map("parts", paying, ["part"]).id
        with ctx.limit("llm"):
            if cause in ("key", "raised", "part"):
                raise Refused if cause == "key" else PauseTask("the disk is full")
        ctx.spend(usd=1)

    paying.on_pause(lambda task: heard.append(task.status()))
    options = {"budget": {"budget": {"usd": 2}}, "sample": {"sample": 2}}.get(cause, {})
    task = paying.run(range(10), progress=False, **options)
    assert [(status.id, status.state) for status in heard] == [(task.id, "paused")]
    assert REASONS[cause] in heard[0].error


def test_it_may_resume_its_task_and_hears_of_each_pause_under_a_key_of_its_own(app):
    job, keys = app.job("paying")(lambda item, ctx: ctx.spend(usd=1)), []

    @job.on_pause
    def top_up(task, ctx):
        keys.append(ctx.step("key", lambda: ctx.idempotency_key))
        task.resume({"usd": task.status().budget["usd"] + 2})
        wait_until(lambda: task.status().state != "processing")  # The next pause comes while this call runs.

    with inline_worker(app):
        assert job.submit(range(8), budget={"usd": 2}).wait(60).succeeded == 8
    assert len(keys) == len(set(keys)) == 3


def test_a_person_or_an_interrupt_does_not_call_it(app):
    go, heard = threading.Event(), []
    job = app.job("held")(lambda item, ctx: go.wait(60))
    job.on_pause(heard.append)
    with inline_worker(app):
        task = job.submit(range(20))
        task.pause()
        task.resume()
        task_workers.interrupt(app.backend.db, int(task.id))
        go.set()
        task.wait(60, stop_on_pause=True)
    assert heard == []


def test_one_that_raises_is_retried_and_is_on_record(app):
    job = app.job("paying", retries=1, backoff=0)(lambda item, ctx: None)
    job.on_pause(lambda task: 1 / 0)
    with inline_worker(app):
        task = job.submit(range(3), sample=1)
        wait_until(lambda: len(task.failed_runs()) == 2)
        task.resume()
        assert task.wait(60).succeeded == 3
    assert [(run.of, run.attempt) for run in task.failed_runs()] == [("on_pause", 1), ("on_pause", 2)]
