"""Waiting for many tasks at once."""

from contextlib import closing

import pytest

from fanout_core import Fanout, InvalidInput, NotFound
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query


@pytest.mark.slow
def test_each_status_is_final_and_in_the_order_given(app):
    job = app.job("echo")(lambda item, ctx: item.data)
    job.on_finish(lambda task: task.params["n"])
    tasks = [job.submit(range(n % 3), params={"n": n}) for n in range(250)]
    wanted = [*reversed(tasks), tasks[7]]
    with inline_worker(app, 4):
        statuses = app.wait(iter(wanted), 60)
    assert [(status.result, status.succeeded) for status in statuses] == [(n, n % 3) for n in [*range(250)[::-1], 7]]
    assert app.wait(wanted, 0) == statuses
    assert app.wait([]) == []


def test_a_timeout_names_the_task_that_has_not_ended(app):
    job = app.job("echo")(lambda item, ctx: item.data)
    cancelled, stuck = job.submit([1]), job.submit([1, 2])
    cancelled.cancel()
    with pytest.raises(TimeoutError, match=f"task {stuck.id} did not end within 0.05 s: it is pending, with 0 of 2"):
        app.wait([cancelled, stuck], 0.05)


def test_a_deleted_task_is_not_waited_for(app, url):
    task = app.job("echo")(lambda item, ctx: item.data).submit([1])
    query(url, "DELETE FROM fanout.task")
    with pytest.raises(NotFound):
        app.wait([task])


def test_an_id_or_a_task_of_another_app_is_refused(app, url):
    task = app.job("echo")(lambda item, ctx: item.data).submit([1])
    with closing(Fanout(url)) as other:
        for wrong in (task.id, other.task(task.id)):
            with pytest.raises(InvalidInput, match="tasks of this app"):
                app.wait([task, wrong])
