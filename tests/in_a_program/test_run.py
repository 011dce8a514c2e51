"""`job.run` and `task.run`, and what such a worker leaves alone on a shared database."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import structlog

from fanout_core import Conflict, Fanout, InvalidInput, PauseTask, UnknownJob
from fanout_core.model.states import Outcome
from fanout_core.store.operation import diagnosis, overview
from fanout_core.store.task import tasks
from fanout_core.supervisor.inline import inline_worker
from tests.counting.test_plans import rows_read
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def counts(task):
    status = task.status()
    return status.state, status.succeeded, status.failed


def test_it_lists_runs_retries_and_finishes_and_leaves_the_program_as_it_was(app, url, capsys):
    structlog.reset_defaults()
    app.queue("wide", 20)
    together = threading.Barrier(20)

    @app.job("square", "wide", backoff=0.01)
    def square(item, ctx):
        if item.data < 20:
            together.wait(30)  # The queue's cap, and not 8 threads.
        if item.data == 30 or (item.data == 31 and ctx.attempt == 1):
            raise ValueError("not this one")
        return item.data**2

    square.items(lambda params: range(params["count"]))
    square.on_finish(lambda task: sum(item.result for item in task.items("succeeded")))
    task = square.run(params={"count": 40}, key="once")

    assert counts(task) == ("completed", 39, 1)
    assert task.status().result == sum(n**2 for n in range(40)) - 900
    out, err = capsys.readouterr()
    assert out == "" and "40/40 done, 1 failed" in err and "failed: 30: ValueError: not this one" in err
    assert not structlog.is_configured() and query(url, "SELECT 1 FROM fanout.worker") == []
    assert square.run(params={"count": 40}, key="once", progress=False) == task
    assert capsys.readouterr().err == ""

    for bad in ({"threads": 0}, {"connection": object()}, {"priority": "high"}):
        with pytest.raises(InvalidInput, match=next(iter(bad))):
            square.run([1], **bad)
    assert list(app.tasks()) == [task]
    with closing(Fanout(url)) as other, pytest.raises(UnknownJob, match="does not declare"):
        other.task(task.id).run()
    with pytest.raises(InvalidInput, match="declared twice"):
        app.job("square")(lambda item, ctx: None)


def test_a_pause_ends_it_and_holds_until_resume_and_async_clients_outlive_a_run(app, capsys):
    app.queue("calls", None, per_process=300)
    everyone, loops, paused = asyncio.Barrier(300), set(), []

    @app.job("call", "calls")
    async def call(item, ctx):
        loops.add(asyncio.get_running_loop())
        if item.data < 300 and not paused:
            await everyone.wait()
            if item.data == 0:
                paused.append(True)
                raise PauseTask("no credit")
            await asyncio.sleep(0.3)
        with pytest.raises(Conflict, match="handler cannot call run"):
            call.run([])

    task = call.run(range(400))
    state, succeeded, failed = counts(task)
    assert (state, failed) == ("paused", 0) and succeeded >= 299
    assert list(task.items("processing")) == [] and "is paused: no credit" in capsys.readouterr().err
    assert counts(task.run()) == ("paused", succeeded, 0)
    task.resume()
    assert counts(task.run(progress=False)) == ("completed", 400, 0)
    assert len(loops) == 1


def test_a_sample_and_a_budget_each_end_a_run_once_on_item_has_caught_up(app):
    app.queue("default", 5)
    job, saved = app.job("paid")(lambda item, ctx: ctx.spend(usd=1)), []
    job.on_item(lambda record, connection: saved.append(record.key))

    task = job.run(range(100), sample=10)
    assert counts(task.run()) == ("paused", 10, 0) and len(saved) == 10 and task.status().projected == {"usd": 100}
    task.resume(budget={"usd": 50})
    assert counts(task.run().run()) == ("paused", 50, 0) and len(saved) == 50
    task.resume(budget={"usd": 200})
    assert counts(task.run()) == ("completed", 100, 0) and len(set(saved)) == len(saved) == 100


def test_it_takes_serves_and_changes_nothing_but_its_own(app, url, capsys):
    with closing(Fanout(url)) as deployed:
        deployed.queue("theirs", 3)
        deployed.queue("shared", 5)
        deployed.limit("llm", rate="10/second")
        deployed.job("work", "theirs")(lambda item, ctx: "theirs")
        deployed.job("other", "shared")(lambda item, ctx: "theirs")
        hand = HandWorker(deployed)
        theirs = deployed.submit("work", [1, 2])
    query(url, "SELECT fanout.remove_worker(%s, false)", [hand.owner.worker])  # Scaled to zero.
    app.queue("theirs", 100)
    app.queue("shared", 2)
    app.limit("llm", rate="1/second")
    app.limit("own", 7)
    gate, seen = threading.Event(), []
    work = app.job("work", "shared")(lambda item, ctx: seen.append(ctx.task_id) or gate.wait(30))
    mine, db = work.submit(range(4)), app.backend.db

    with ThreadPoolExecutor() as background:
        running = background.submit(mine.run)
        wait_until(lambda: len(seen) == 2)
        assert [(each.queue, each.actor) for each in diagnosis.unserved(db)] == [("theirs", "work.child")]
        neighbour = work.submit(range(3), priority=9)
        assert neighbour.waiting().reason == theirs.waiting().reason == "no_worker"
        assert mine.waiting() is None
        assert ("shared", "work.manager", False) in diagnosis.unserved(db)
        assert [(q.name, q.concurrency, q.workers) for q in overview.queues(db)] == [("shared", 5, 0), ("theirs", 3, 0)]
        assert [(each.concurrency, each.rate) for each in overview.limits(db)] == [(None, 10), (7, None)]
        assert [(each.task, each.queues) for each in overview.workers(db)] == [(mine.id, [])]
        assert tasks.move_misplaced(db) == []
        gate.set()
        running.result()

    assert counts(mine) == ("completed", 4, 0) and set(seen) == {mine.id}
    assert query(url, "SELECT queue FROM fanout.job WHERE name = 'work'") == [("theirs",)]
    assert query(url, "SELECT 1 FROM fanout.clock") == []
    err = capsys.readouterr().err
    assert "the limit llm keeps the bounds that other workers declared (any number at once, 10 in 1 s)" in err
    assert "other workers serve" not in err

    HandWorker(app)
    assert counts(neighbour.run()) == ("completed", 3, 0)
    assert "warning: other workers serve the job work" in capsys.readouterr().err
    with inline_worker(app):
        assert counts(work.run([1])) == ("completed", 1, 0)


def test_its_claims_read_no_other_backlog_and_keep_to_a_groups_cap(app, url):
    app.queue("default", None, per_group=6)
    job = app.job("work")(lambda item, ctx: None)
    hand = HandWorker(app)
    job.submit(range(5000), priority=1)
    mine = job.submit(range(2000))
    for _ in range(7):
        hand.dispatch()
    query(url, "UPDATE fanout.worker SET task_id = %s", [mine.id])
    probe = hand.settle_and_claim(free_threads=1)[0]
    hand.settle_and_claim([probe._replace(outcome=Outcome.PROBED, payload="down", delay=None)])

    def claim(session):
        session.rows(
            """SELECT fanout.claim(%(worker)s, %(process)s, %(epoch)s, 'default', '{work.manager}', '{work.child}',
                   8, 0, 0, NULL, false, '{}')""",
            hand.owner._asdict(),
        )

    assert rows_read(hand.db, claim) < 100
    claimed = query(url, "SELECT task_id::text, position FROM fanout.queue WHERE owner IS NOT NULL ORDER BY 2")
    assert claimed == [(mine.id, position) for position in range(1, 7)]  # The failed probe has gone to the back.


def test_the_command_takes_only_its_own_task(fleet):
    (fleet.folder / "items.jsonl").write_text("{}\n" * 3)
    with closing(Fanout(fleet.url)) as app:
        theirs = app.job("capped", "capped")(lambda item, ctx: None).submit([{}], priority=5)
        run = fleet.run("run", "capped", "--items", "items.jsonl", "--processes", 1)
        assert run.returncode == 0 and len(fleet.notes("end")) == 3
        assert counts(theirs) == ("pending", 0, 0)
