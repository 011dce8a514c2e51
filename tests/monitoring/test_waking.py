"""A pool at zero wakes for whatever comes due. Retries and sleepers are in the two files named test_demand.py."""

from contextlib import closing
from datetime import UTC, timedelta

import pytest

from fanout_core import upkeep
from fanout_core.api.submission import scheduling
from fanout_core.store.operation import overview, sweeping
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker
from tests.support.metrics import collect
from tests.support.postgres import query
from tests.support.waiting import wait_until


@pytest.fixture
def demand(app, url, collector):
    """The answer for the queue `work`, on which all that an autoscaler may read must agree."""

    def read():
        [(total, named, other)] = query(url, "SELECT fanout.demand(), fanout.demand('{work}'), fanout.demand('{x}')")
        assert (total, other) == (named, 0)
        assert sum(queue.demand for queue in overview.queues(app.backend.db)) == total
        return total

    return read


def check(app, days_ago=0):
    """What a worker did at that time."""
    now = sweeping.now(app.backend.db) - timedelta(days=days_ago)
    scheduling.run_due(app.backend, app.declared_schedules, now)


def cron_in(app, **ahead):
    """One that ticks once a day, this long from now."""
    at = sweeping.now(app.backend.db) + timedelta(**ahead)
    return at.astimezone(UTC).strftime("%M %H * * *")


def test_a_tick_wants_a_worker_until_one_has_made_its_task(app, job, demand, collector):
    app.schedule("daily", "job", cron=cron_in(app, hours=12), items=[])
    check(app, days_ago=1)
    assert demand() == collect(collector)["fanout_queue_demand{queue=work}"] == 1
    check(app)
    with inline_worker(app):
        [task] = app.tasks()
        task.wait()
    assert demand() == 0


@pytest.mark.parametrize(("catch_up", "minutes", "wanted"), [(True, 3, 0), (False, 3, 1), (False, 30, 0)])
def test_a_tick_that_may_not_be_late_wakes_the_pool_beforehand(app, job, demand, catch_up, minutes, wanted):
    app.schedule("daily", "job", cron=cron_in(app, minutes=minutes), items=[], catch_up=catch_up)
    check(app)
    assert demand() == wanted


def test_a_schedule_outlasts_weeks_without_a_worker(app, job, url):
    app.schedule("rare", "job", cron=cron_in(app, hours=12), items=[])
    check(app)
    query(url, "UPDATE fanout.schedule SET checked_at = checked_at - interval '25 days'")
    upkeep.sweep(app.backend.db)
    assert [each.name for each in app.schedules()] == ["rare"]


def test_a_schedule_that_was_removed_does_not_keep_a_pool_awake(app, job, url, demand):
    app.schedule("gone", "job", cron=cron_in(app, hours=12), items=[])
    check(app, days_ago=1)
    upkeep.sweep(app.backend.db)
    assert demand() == 1, "no worker has come yet"
    with closing(HandWorker(app).db):
        upkeep.sweep(app.backend.db)
        assert demand() == 1, "this one has only just come"
        query(url, "UPDATE fanout.worker SET started_at = started_at - interval '5 minutes'")
        upkeep.sweep(app.backend.db)
    assert demand() == 0


@pytest.mark.parametrize(("swept_with", "wanted"), [("jobs:app", 0), ("another:app", 1)])
def test_a_schedule_that_was_removed_with_its_queue_wakes_no_pool(app, job, demand, swept_with, wanted):
    """No worker of that queue will ever come to pass over the tick."""
    app.schedule("gone", "job", cron=cron_in(app, hours=12), items=[])
    check(app, days_ago=1)
    scheduling.announce(app.backend, app.declared_schedules, "jobs:app")
    assert demand() == 1
    scheduling.announce(app.backend, {}, swept_with)
    assert demand() == wanted

    scheduling.announce(app.backend, app.declared_schedules, "jobs:app")
    assert demand() == 1, "the deploy was rolled back"


def test_a_schedule_that_an_old_worker_still_runs_is_withdrawn_once_that_has_gone(app, job, url, demand):
    app.schedule("gone", "job", cron=cron_in(app, minutes=3), items=[], catch_up=False)
    check(app)
    scheduling.announce(app.backend, app.declared_schedules, "jobs:app")
    scheduling.announce(app.backend, {}, "jobs:app")
    assert demand() == 1
    query(url, "UPDATE fanout.schedule SET checked_at = checked_at - interval '5 minutes'")
    scheduling.announce(app.backend, {}, "jobs:app")
    assert demand() == 0


def test_a_removed_schedule_is_remembered_until_a_week_after_its_next_tick(app, job, url):
    app.schedule("rare", "job", cron=cron_in(app, hours=12), items=[])
    scheduling.announce(app.backend, app.declared_schedules, "jobs:app")
    query(url, "UPDATE fanout.schedule SET checked_at = checked_at - interval '25 days'")
    scheduling.announce(app.backend, {}, "jobs:app")
    upkeep.sweep(app.backend.db)
    assert [each.name for each in app.schedules()] == ["rare"]
    query(url, "UPDATE fanout.schedule SET next_at = next_at - interval '8 days'")
    upkeep.sweep(app.backend.db)
    assert app.schedules() == []


def test_the_sweeper_announces_what_was_deployed_while_no_worker_ran(app, job, url, demand):
    app.schedule("new", "job", cron=cron_in(app, hours=12), items=[])
    scheduling.announce(app.backend, app.declared_schedules, "jobs:app")
    assert ([each.name for each in app.schedules()], demand()) == (["new"], 0)

    # As if it had had other times, by which nothing was due since a worker last ran.
    query(url, "UPDATE fanout.schedule SET cron = '0 0 1 1 *', checked_at = checked_at - interval '1 day'")
    scheduling.announce(app.backend, app.declared_schedules, "jobs:app")
    assert demand() == 1
    check(app)
    assert len(list(app.tasks())) == 1


@pytest.mark.parametrize("hook", ["on_item", "on_finish"])
def test_a_hook_in_backoff_wants_a_worker_once_it_is_due(app, url, demand, hook):
    job = app.job("hooked", queue="work", backoff=3600)(lambda item, ctx: None)

    @getattr(job, hook)
    def fail(*_):
        raise ConnectionError

    with inline_worker(app):
        job.submit([1])
        wait_until(lambda: query(url, "SELECT 1 FROM fanout.queue WHERE position < 0 AND due_at > now()"))
    assert demand() == 0
    query(url, "UPDATE fanout.queue SET due_at = now() WHERE due_at IS NOT NULL")
    assert demand() == 1


@pytest.mark.slow
def test_fanout_sweep_announces_its_apps_schedules(fleet):
    (fleet.folder / "timed.py").write_text(
        "from fanout_core import Fanout\n"
        "app = Fanout()\n"
        "app.schedule('often', app.job('job')(lambda item, ctx: None), cron='* * * * * *', items=[1])\n"
    )
    assert fleet.run("sweep", FANOUT_APP="timed:app").returncode == 0
    wait_until(lambda: fleet.query("SELECT fanout.demand()") == [(1,)])
    assert fleet.query("SELECT count(*) FROM fanout.task") == [(0,)]
