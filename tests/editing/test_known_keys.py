"""A key gives the first task only for the same work, and that task takes the new options."""

import json
from datetime import UTC, datetime

import pytest
from sqlalchemy import create_engine, make_url

from fanout_core import Conflict, Item
from fanout_core.api.submission import scheduling
from tests.editing.support import counts, named
from tests.support.by_hand import HandWorker
from tests.support.postgres import query


@pytest.fixture
def paid(app, runs):
    @app.job("paid")
    def paid(item, ctx):
        runs[item.key] += 1
        ctx.spend(usd=1)

    return paid


def test_other_items_are_refused_and_the_same_ones_are_known_in_any_order(app, job):
    task = job.submit(named("ab"), key="k")

    def refused(*others):
        for other in others:
            with pytest.raises(Conflict, match=f"task {task.id}.*other items"):
                job.submit(other, key="k", budget={"usd": 1})

    refused([], named("a"), named("ac"), [Item("a", "a"), Item("b", "changed")], named("abc"), ["a", "b"])
    with pytest.raises(Conflict, match="other items"):
        job.submit(named("z")).rerun(key="k")
    task.add(named("d"))
    task.add(named("c"))
    assert {job.submit(named(keys), key="k") for keys in ("ab", "ba", "abd", "abcd")} == {task}
    refused(named("cd"), named("acd"), named("abcde"))
    assert (task.status().total, task.status().budget) == (4, {})

    odd = [{"x": 1, "y": [2]}, "\0", "\ud800"]
    assert job.submit(odd, key="odd") == job.submit([{"y": [2], "x": 1}, *odd[1:]], key="odd")
    with pytest.raises(Conflict):
        job.submit([odd[0], "\0\0", odd[2]], key="odd")


def test_given_items_do_not_pass_for_listed_ones(app, job, start):
    job.items(lambda params: named("ab"))
    job.submit(named("z"), key="given")
    listed = job.submit(key="listed")
    for items, key in ((None, "given"), ([], "listed")):
        with pytest.raises(Conflict, match="other items"):
            job.submit(items, key=key)
    start()
    listed.wait(60)
    assert job.submit(key="listed") == job.submit(named("ab"), key="listed") == listed


def test_each_group_has_its_own_keys(app, job):
    tasks = {group: job.submit([group], key="k", group=group) for group in (None, "acme", "zenith")}
    assert len(set(tasks.values())) == 3
    for group, task in tasks.items():
        assert job.submit([group], key="k", group=group) == task
    assert list(app.tasks(key="k", group="acme")) == [tasks["acme"]]
    assert tasks["acme"].rerun(key="k", group="new") not in tasks.values()


def test_a_tick_makes_one_task_while_workers_disagree_about_its_options(app, job):
    tick, made = datetime(2020, 1, 1, tzinfo=UTC), set()
    theirs = job.submit([9], key="s@2020-01-01T00:00:00Z", group="customer")
    for n, group in enumerate(["old", "new", None], 1):
        app.declared_schedules.clear()
        app.schedule("s", job, cron="0 0 * * *", items=[n], group=group, budget={"usd": n})
        made.add(scheduling._submit(app.backend, app.declared_schedules["s"], tick))
    [task] = (app.task(number) for number in made)
    assert (task != theirs, task.status().group, task.status().budget) == (True, "old", {"usd": 1})


def test_a_script_that_is_run_again_with_a_higher_budget_carries_on(paid, runs, fleet):
    def run(**options):
        status = paid.run(range(10), key="k", progress=False, **options).status()
        return status.state, status.succeeded, status.budget

    assert run(budget={"usd": 2}) == run(budget={"usd": 2}) == run() == ("paused", 2, {"usd": 2})
    assert run(budget={"usd": 1}) == ("paused", 2, {"usd": 1})
    assert run(budget={"usd": 5}) == ("paused", 5, {"usd": 5})
    paid.submit(range(10), key="k").resume(budget={"usd": 7})
    assert run(budget={"usd": "5.0"}) == ("paused", 7, {"usd": 7})
    assert run(budget={}) == ("completed", 10, {})
    assert list(runs.values()) == [1] * 10


def test_a_new_budget_lifts_no_other_pause(app, url, paid, runs, fleet):
    held = paid.submit(range(10), key="held", budget={"usd": 1})
    held.pause()
    status = paid.submit(range(10), key="held", budget={"usd": 9}).status()
    assert (status.state, status.budget) == ("paused", {"usd": 9})

    for usd in (2, 100):  # The first runs out with the sample's last item.
        task = paid.run(range(10), key="sampled", sample=2, budget={"usd": usd}, progress=False)
        assert counts(task.status()) == ("paused", 10, 2, 0, 0)
    assert task.status().paused_by == "sample"
    with pytest.raises(Conflict, match="submitted with a sample of 2"):
        paid.submit(range(10), key="sampled", sample=5)


def test_a_new_priority_and_max_failed_apply_also_in_the_callers_transaction(app, url, job, start):
    worker = HandWorker(app)
    job.submit(named("xy"))
    task = job.submit(named(["bad", "b"]), key="k", priority=-1)
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg2"))
    with engine.begin() as connection:
        assert job.submit(named(["bad", "b"]), key="k", priority=1, max_failed=0, connection=connection) == task
    engine.dispose()
    worker.dispatch()
    [first] = worker.settle_and_claim(free_threads=1)
    assert (first.task_id, task.status().priority) == (int(task.id), 1)
    worker.settle_and_claim([first._replace(outcome="failed", payload="no good")])
    assert counts(task.status()) == ("failed", 2, 0, 1, 1)
    assert query(url, "SELECT 1 FROM fanout.incoming") == []


@pytest.mark.slow
def test_repeating_a_command_undoes_neither_its_sample_nor_a_persons_pause(app, fleet):
    fleet.environment["FANOUT_APP"] = "fanout_workers:app"
    command = ["run", "synthetic", "--param", "count:=10", "--param", "seconds:=0", "--key", "k", "--processes", 1]
    for _ in range(2):
        done = fleet.run(*command, "--sample", 3)
        assert (done.returncode, len(done.stdout.splitlines())) == (0, 3), done.stderr
    [task] = app.tasks()
    assert counts(task.status()) == ("paused", 10, 3, 0, 0)
    assert [json.loads(line)["state"] for line in fleet.run(*command).stdout.splitlines()] == ["succeeded"] * 10
    assert "cannot go with" in fleet.run("run", "--task", task.id, "--param", "count:=20").stderr
    task.redo(["0"])
    task.pause()
    assert (fleet.run(*command).returncode, counts(task.status())) == (1, ("paused", 10, 9, 0, 0))
