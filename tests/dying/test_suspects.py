"""Items that were in flight at a death slow their queue only while it is their turn."""

import pytest

from fanout_core.store import claims
from fanout_core.store.claims import Actors, ClaimRequest
from tests.support.by_hand import HandWorker
from tests.support.postgres import query


@pytest.fixture
def job(app):
    app.queue("default", concurrency=None)
    return app.job("work")(lambda item, ctx: None)


def died_in_a_crowd(url, task):
    query(url, "UPDATE fanout.queue SET deaths = 1, crowd = 4 WHERE task_id = %s", [task.id])


def halt_and_leave_messages(url, task):
    """As a large task is for a while after a pause."""
    query(url, "UPDATE fanout.task SET state = 'paused', clearing = true WHERE id = %s", [task.id])


def tasks_of(runs):
    return [str(run.task_id) for run in runs]


def tasks_claimed_beside(worker, waiting_group, free=20):
    return tasks_of(worker.settle_and_claim(free_threads=free, avoid=[("default", waiting_group)]))


def test_they_do_not_slow_the_work_of_a_higher_priority(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, suspects := job.submit(range(10)))
    urgent = job.submit(range(20), priority=1)
    runs = worker.settle_and_claim(free_threads=20)
    assert tasks_of(runs) == [urgent.id] * 20
    assert tasks_of(worker.settle_and_claim(runs, free_threads=20)) == [suspects.id] * 4


def test_a_little_work_of_a_higher_priority_lets_no_more_of_them_through(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, suspects := job.submit(range(10)))
    urgent = job.submit([0], priority=1)
    assert tasks_of(worker.settle_and_claim(free_threads=20)) == [urgent.id, *[suspects.id] * 3]


def test_work_of_a_higher_priority_that_cannot_start_lets_no_more_of_them_through(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, suspects := job.submit(range(10)))
    job.submit(range(20), group="held", priority=1)
    assert tasks_claimed_beside(worker, "held") == [suspects.id] * 4


def test_their_group_keeps_its_turn_until_a_process_has_room_for_them(app, url, job):
    worker = HandWorker(app)
    other = job.submit(range(100), group="other")
    runs = worker.settle_and_claim(free_threads=10)
    died_in_a_crowd(url, suspects := job.submit(range(10), group="suspects"))
    job.submit(range(20), group="held", priority=1)
    assert [tasks_claimed_beside(worker, "held", free=1) for _ in range(3)] == [[], [], []]
    worker.settle_and_claim(runs, free_threads=0)
    assert sorted(tasks_claimed_beside(worker, "held")) == [other.id] * 2 + [suspects.id] * 2


def test_paused_work_of_a_higher_priority_lets_no_more_of_them_through(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, suspects := job.submit(range(10)))
    halt_and_leave_messages(url, job.submit(range(20), priority=1))
    assert tasks_of(worker.settle_and_claim(free_threads=20)) == [suspects.id] * 4


def test_they_slow_nothing_once_their_task_is_paused(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, suspects := job.submit(range(10)))
    halt_and_leave_messages(url, suspects)
    other = job.submit(range(20))
    assert tasks_of(worker.settle_and_claim(free_threads=20)) == [other.id] * 20


def test_a_batch_of_them_is_no_larger_than_their_crowd(app, url):
    batched = app.job("batched", batch=10)(lambda items, ctx: None)
    worker = HandWorker(app)
    query(url, """UPDATE fanout.worker SET batches = '{"batched.child": 10}'""")
    died_in_a_crowd(url, batched.submit(range(10)))
    worker.settle_and_claim(free_threads=1)
    assert query(url, "SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL") == [(4,)]


def test_they_do_not_slow_other_groups_while_their_own_waits_for_a_limit(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, job.submit(range(10), group="held"))
    free = job.submit(range(20), group="free")
    assert tasks_claimed_beside(worker, "held") == [free.id] * 20


def test_they_do_not_slow_a_worker_that_serves_another_task(app, url, job):
    worker = HandWorker(app)
    died_in_a_crowd(url, job.submit(range(10)))
    own = job.submit(range(20))
    query(url, "UPDATE fanout.worker SET task_id = %s", [own.id])
    assert tasks_of(worker.settle_and_claim(free_threads=20)) == [own.id] * 20


def test_a_process_that_waits_to_run_one_alone_looks_at_no_further_queue(app, url, job):
    other = app.job("other", queue="other")(lambda item, ctx: None)
    worker = HandWorker(app)
    job.submit(range(2))
    assert len(worker.settle_and_claim(free_threads=1)) == 1
    query(url, "UPDATE fanout.queue SET deaths = 2 WHERE owner IS NULL")
    other.submit([0])
    asks = [ClaimRequest(queue, 0, 0) for queue in ("default", "other")]
    reply = claims.settle_and_claim(worker.db, worker.owner, [], asks, Actors([], worker.work), 7)
    assert ([(report.queue, report.isolating) for report in reply.reports], reply.claims) == ([("default", True)], [])
