"""One task for each tick."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from fanout_core import Fanout, InvalidInput, upkeep
from fanout_core.api.submission import scheduling
from fanout_core.store.task import schedules
from tests.support.postgres import query
from tests.support.waiting import wait_until
from tests.watching.support import serving


def scheduled(app, **options):
    if "work" not in app.jobs:
        app.job("work")(lambda item, ctx: None)
    app.schedule(options.pop("name", "s"), "work", **{"items": [1]} | options)
    return app


def check(app, at, **how):
    """What a worker does when the database's clock says this."""
    now = at if isinstance(at, datetime) else datetime.fromisoformat(f"2020-06-01T{at}Z")
    scheduling.run_due(app.backend, app.declared_schedules, now, **how)


def ticks(app, name="s"):
    keys = [task.status().key for task in app.tasks()]
    return sorted(key.partition("@")[2][5:16] for key in keys if key.startswith(f"{name}@"))


@pytest.mark.parametrize(
    ("start", "fixed", "hourly"),
    [
        ("2026-03-28T23:10Z", ["03-29T01:00"], ["23:30", "00:30", "01:30", "02:30"]),  # There is no 02:30 in Berlin.
        ("2026-10-24T23:10Z", ["10-25T00:30"], ["23:30", "00:30", "01:30", "02:30"]),  # There are two.
    ],
)
def test_three_workers_make_one_task_for_each_tick_as_the_clocks_change(url, app, start, fixed, hourly):
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        workers = [stack.enter_context(closing(Fanout(url))) for _ in range(3)]
        for number, worker in enumerate(workers):
            options = {"timezone": "Europe/Berlin", "overlap": True, "params": {"code": number}}
            scheduled(worker, name="fixed", cron="30 2 * * *", **options)
            scheduled(worker, name="hourly", cron="30 * * * *", **options)
        for step in range(24):
            now = datetime.fromisoformat(start) + timedelta(minutes=10 * step)
            list(pool.map(lambda worker, now=now: check(worker, now, starting=True), workers))
            assert query(url, "SELECT min(next_at) FROM fanout.schedule")[0][0] > now
    assert ticks(app, "fixed") == fixed
    assert [tick[6:] for tick in ticks(app, "hourly")] == hourly
    assert [status.error for status in app.schedules()] == [None, None]


def test_missed_ticks_open_tasks_and_failures(app, monkeypatch):
    scheduled(app, cron="0 * * * *", params=lambda tick: {"inverse": 1 / (tick.hour - 8)}, priority=3)
    scheduled(app, name="punctual", cron="0 * * * *", catch_up=False, overlap=True)
    check(app, "00:30:00")
    assert list(app.tasks()) == []
    check(app, "05:30:00")
    punctual, status = app.schedules()
    first = app.task(status.last_task)
    assert (ticks(app), first.status().priority, first.status().params) == (["06-01T05:00"], 3, {"inverse": -1 / 3})
    assert (ticks(app, "punctual"), punctual.error) == ([], "no worker got to it within a minute")

    check(app, "06:00:00")
    assert (ticks(app, "punctual"), app.schedules()[0].error) == (["06-01T06:00"], None)
    assert app.schedules()[1].error == f"task {first.id} was still open"
    first.cancel()
    first.delete()
    check(app, "06:59:59")
    check(app, "08:00:00")
    assert (ticks(app), app.schedules()[1].error) == ([], "ZeroDivisionError: division by zero")

    # A worker that dies after submitting leaves the tick to another, which finds the task.
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(schedules, "record_task", lambda *_: sys.exit())
        check(app, "09:00:00")
    check(app, "09:00:05")
    assert (ticks(app), app.schedules()[1].last_at.hour) == (["06-01T09:00"], 9)


def test_a_worker_with_other_params_finds_the_task_that_a_dead_one_submitted(url, app, monkeypatch):
    scheduled(app, cron="0 * * * *", params={"code": 1})
    check(app, "00:30:00")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(schedules, "record_task", lambda *_: sys.exit())
        check(app, "01:00:00")
    with closing(scheduled(Fanout(url), cron="0 * * * *", params={"code": 2})) as other:
        check(other, "01:00:05")
    [task], [status] = app.tasks(), app.schedules()
    assert (status.last_task, status.error, task.status().params) == (task.id, None, {"code": 1})


def test_a_deploy_changes_a_schedule_and_removes_it(url, app):
    old = scheduled(app, cron="0 * * * *", overlap=True)
    with closing(scheduled(Fanout(url), cron="1,50 * * * *", overlap=True)) as new:
        check(old, "00:59:40", starting=True)
        check(new, "00:59:50", starting=True)
        for at in ("01:00:10", "01:01:00"):
            check(old, at)
            check(new, at)
    assert ticks(app) == ["06-01T01:01"]
    check(old, "02:00:00")  # It was rolled back.
    assert ticks(app) == ["06-01T01:01", "06-01T02:00"]
    assert [(each.cron, each.active, each.next_at) for each in app.schedules()] == [("0 * * * *", False, None)]

    with closing(scheduled(Fanout(url), name="kept", cron="0 0 1 1 *")) as other:
        check(other, datetime.now(UTC))
    upkeep.sweep(app.backend.db)
    assert [(each.name, each.active, each.next_at.month) for each in app.schedules()] == [("kept", True, 1)]


def test_what_cannot_work_is_refused_at_declaration():
    class Typed(BaseModel):
        size: int

    app = Fanout()
    app.job("work", params=Typed)(lambda item, ctx: None)
    good = {"cron": "0 0 * * *", "items": [1], "params": {"size": 1}}
    bad = {
        "cron": ["61 * * * *", "daily", "0 0 30 2 *", "* * */20 * 1L", None],
        "timezone": ["Mars/Olympus", "../etc", "Europe", "", None],
        "params": [{"size": "large"}, None],
        "items": [None, "abc", [object()]],
        "priority": ["high"],
        "overlap": ["skip"],
    }
    for field, values in bad.items():
        for value in values:
            with pytest.raises(InvalidInput) as refused:
                app.schedule("s", "work", **good | {field: value})
            assert refused.value.field.startswith(field), value
    with pytest.raises(InvalidInput, match="unknown job"):
        app.schedule("s", "other", **good)
    app.schedule("s", "work", **good | {"params": lambda tick: {"size": tick.day}})
    with pytest.raises(InvalidInput, match="declared twice"):
        app.schedule("s", "work", **good)


@pytest.mark.slow
def test_real_workers_keep_a_schedule_through_a_restart(app, fleet):
    def start():
        return fleet.start("worker", "--processes", 1, "--app", "tests.shapes.scheduled_app:app")

    def more_tasks():
        wanted = len(list(app.tasks())) + 2
        wait_until(lambda: len(list(app.tasks())) >= wanted)

    workers = [start() for _ in range(3)]
    for worker in workers:
        worker.wait_for_log("worker_ready")
    more_tasks()
    assert [worker.terminate() for worker in workers] == [0, 0, 0]
    last = start()
    more_tasks()
    tasks = list(app.tasks())
    assert {status.succeeded for status in app.wait(tasks, 60)} == {1}
    times = [datetime.fromisoformat(record.result) for task in tasks for record in task.items()]
    assert [task.status().key for task in tasks] == [f"often@{time:%Y-%m-%dT%H:%M:%S}Z" for time in times]
    assert last.terminate() == 0

    [listed] = json.loads(fleet.run("schedules", "--json").stdout)
    assert (listed["active"], listed["last_task"]) == (True, next(app.tasks()).id)
    assert listed["next_at"] > listed["last_at"]
    assert f"{listed['last_task']} {listed['last_state']}" in fleet.run("schedules").stdout
    with serving(app) as api:
        assert api.get("/schedules").json() == json.loads(json.dumps([listed]).replace("+00:00", "Z"))
