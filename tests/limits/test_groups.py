"""Groups take turns, on queues and in limits' lines, and have caps of their own."""

import asyncio
from collections import Counter

import pytest

from fanout_core import InvalidInput
from fanout_core.api import operating
from fanout_core.runtime.limits import client
from fanout_core.store.operation import overview
from fanout_core.upkeep import sweep
from tests.counting.test_plans import rows_read
from tests.sharing.watching import wait_for_line
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


@pytest.fixture
def job(app):
    return app.job("work")(lambda item, ctx: None)


def claim(worker, count, at_once=1):
    """The tasks of the next claims, which are settled as they come."""
    tasks = []
    while len(tasks) < count and (runs := worker.settle_and_claim(free_threads=min(at_once, count - len(tasks)))):
        worker.settle_and_claim(runs)
        tasks += [str(run.task_id) for run in runs]
    return tasks


@pytest.mark.parametrize("at_once", [1, 3, 10])
def test_a_group_with_one_task_gets_as_many_turns_as_one_with_twenty(app, job, at_once):
    worker = HandWorker(app)
    many = [job.submit(range(50), group="large").id for _ in range(20)]
    claim(worker, 7)
    small = job.submit(range(30), group="small").id
    order = claim(worker, 60, at_once)
    assert order.count(small) == 30
    assert small in order[:2]
    assert {Counter(order)[task] for task in many} == {1, 2}


@pytest.mark.parametrize("at_once", [1, 7])
def test_a_task_with_no_group_is_a_group_of_its_own(app, job, at_once):
    worker = HandWorker(app)
    alone = [job.submit(range(100)).id for _ in range(2)]
    claim(worker, 21)
    shared = [job.submit(range(100), group="team").id for _ in range(2)]
    other = job.submit(range(100), group="Ünï/'; --").id
    turns = Counter(claim(worker, 80, at_once))
    assert [turns[task] for task in (*alone, other)] == pytest.approx([20] * 3, abs=1)
    assert [turns[task] for task in shared] == pytest.approx([10] * 2, abs=1)


def test_a_late_task_takes_turns_within_its_group_and_priority_goes_first(app, job):
    worker = HandWorker(app)
    job.submit(range(100), group="team")
    claim(worker, 50)
    late, urgent = job.submit(range(20), group="team").id, job.submit(range(3), group="other", priority=1).id
    order = claim(worker, 23)
    assert (order[:3], order.count(late)) == ([urgent] * 3, 10)


def test_per_group_caps_each_group_across_workers_and_holds_no_other_back(app, job):
    app.queue("default", concurrency=None, per_group=3)
    workers = [HandWorker(app), HandWorker(app)]
    groups = {
        job.submit(range(50), group=group, priority=int(group == "a")).id: group for group in ["a", "a", "b", None]
    }
    runs = [run for _ in range(4) for worker in workers for run in worker.settle_and_claim(free_threads=2)]
    assert Counter(groups[str(run.task_id)] for run in runs) == {"a": 3, "b": 3, None: 3}
    assert overview.queues(app.backend.db)[0].demand == 9
    [again] = workers[0].settle_and_claim([runs[-1]], free_threads=8)
    assert groups[str(again.task_id)] == groups[str(runs[-1].task_id)]


def test_a_claim_reads_little_among_2000_groups_and_behind_a_full_group(app, url, job):
    app.queue("default", concurrency=None, per_group=1)
    worker = HandWorker(app)
    job.submit(range(3000), group="a full one")
    for _ in range(3):
        worker.dispatch()
    assert len(worker.settle_and_claim(free_threads=8)) == 1
    query(
        url,
        """SELECT fanout.submit_task('work', 'default', NULL, 0, '{}', false, NULL, NULL, false, 2, '{a,b}', '{1,2}',
               jsonb_build_object('group', 'group ' || n)) FROM generate_series(1, 2000) n""",
    )
    sql = """SELECT cardinality(ids) FROM fanout.claim(
                 %(worker)s, %(process)s, %(epoch)s, 'default', '{}', '{work.child}', 8, 0, 0, NULL, false, '{}')"""
    got = []
    assert rows_read(worker.db, lambda session: got.extend(session.rows(sql, worker.owner._asdict()))) < 200
    assert got == [(8,)]


def test_a_group_with_one_call_does_not_wait_behind_another_groups_thirty(app, start):
    app.limit("api", concurrency=1)
    order = []

    @app.job("ask")
    async def ask(item, ctx):
        async def call():
            async with ctx.limit("api"):
                order.append(item.data)

        await asyncio.gather(*(call() for _ in range(item.data)))

    operating.set_limit(app, "api", concurrency=0)
    start()
    tasks = [ask.submit([30], group="large") for _ in range(3)]
    wait_for_line(app, running=0, waiting=90)
    tasks.append(ask.submit([1], group="small"))
    wait_for_line(app, running=0, waiting=91)
    operating.reset_limit(app, "api")
    app.wait(tasks, 30)
    assert (len(order), order.index(1)) == (91, 1)


def test_a_limit_for_each_group_bounds_each_alone(app, start, gate):
    app.queue("default", concurrency=None)
    app.limit("api", concurrency=2, per_group=True)
    inside = []

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            inside.append(item.data)
            gate.wait()

    tasks = [ask.submit([name] * 3, group=name) for name in ("a", "b", None)]
    start(threads=9)
    wait_for_line(app, running=6, waiting=3)
    wait_until(lambda: len(inside) == 6)
    assert Counter(inside) == {"a": 2, "b": 2, None: 2}
    gate.set()
    assert [status.succeeded for status in app.wait(tasks, 30)] == [3] * 3


def test_a_group_that_waits_for_its_own_limit_still_runs_on_other_queues(app, start, job):
    app.queue("slow", concurrency=None)
    app.limit("api", per_group=True)

    @app.job("ask", "slow")
    def ask(item, ctx):
        with ctx.limit("api"):
            pass

    operating.set_limit(app, "api", concurrency=0)
    start(threads=2)
    ask.submit(range(10), group="acme")
    wait_for_line(app, running=0, waiting=2)
    assert job.submit(range(10), group="acme").wait(10).succeeded == 10


def test_a_line_among_thousands_asks_seldom_and_still_hears_of_a_raised_bound(app, url, start, gate, monkeypatch):
    monkeypatch.setattr(client, "_POLLS_A_SECOND", 0.001)
    app.limit("api", concurrency=1, per_group=True)

    @app.job("ask")
    def ask(item, ctx):
        with ctx.limit("api"):
            gate.wait()

    start()
    ask.submit(range(2), group="acme")
    wait_for_line(app, running=1, waiting=1)
    query(url, "UPDATE fanout.limit_line SET seen_at = now() - interval '1 min'")
    operating.set_limit(app, "api", concurrency=2)
    wait_for_line(app, running=2, waiting=0)


def test_the_sweeper_forgets_only_groups_that_are_idle(app, url, job):
    app.limit("api", rate="1/day", per_group=True)
    worker = HandWorker(app)
    job.submit([0])
    [run] = worker.settle_and_claim(free_threads=1)
    for group in ("idle", "recent", "busy"):
        worker.ask_limit(f"api/{group}", run)
        worker.ask_limit(f"api/{group}", in_use=int(group == "busy"))
    query(url, "UPDATE fanout.limit_state SET granted_at = now() - interval '3 days' WHERE limit_key <> 'api/recent'")
    sweep(app.backend.db)
    assert overview.limits(app.backend.db)[0].spent == 3  # A counter must not fall.
    for table in ("limit_state", "limit_window"):
        assert query(url, f"SELECT limit_key FROM fanout.{table} ORDER BY 1") == [("api/busy",), ("api/recent",)]


@pytest.mark.parametrize("group", ["", " a", "a\n", "a\0", "x" * 201, 7])
def test_a_bad_group_is_refused(job, group):
    with pytest.raises(InvalidInput, match="a group must be text"):
        job.submit([0], group=group)


def test_a_worker_for_one_task_leaves_it_alone_while_enough_of_its_group_wait(app, url):
    job = app.job("work")(lambda item, ctx: None)
    worker = HandWorker(app)
    query(url, "UPDATE fanout.worker SET task_id = %s", [job.submit(range(5), group="held").id])

    def claim(*avoid):
        return len(worker.settle_and_claim(free_threads=8, avoid=avoid))

    assert [claim(("default", "held")), claim(("elsewhere", "held"))] == [0, 5]
