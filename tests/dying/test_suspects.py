"""Items that were in flight at a death have fewer neighbours, and slow only the process that holds them."""

import pytest

from fanout_core.model.states import Outcome
from tests.support.by_hand import HandWorker
from tests.support.postgres import query


@pytest.fixture
def job(app):
    app.queue("default", concurrency=None)
    return app.job("work")(lambda item, ctx: None)


def died_in_a_crowd(url, task, crowd=4):
    query(url, "UPDATE fanout.queue SET crowd = %s WHERE task_id = %s", [crowd, task.id])


def halt_and_leave_messages(url, task):
    """As a large task is for a while after a pause."""
    query(url, "UPDATE fanout.task SET state = 'paused', clearing = true WHERE id = %s", [task.id])


def tasks_of(runs):
    return [str(run.task_id) for run in runs]


def tasks_claimed_beside(worker, waiting_group, free=20):
    return tasks_of(worker.settle_and_claim(free_threads=free, avoid=[("default", waiting_group)]))


def test_each_death_leaves_fewer_neighbours_until_two_alone_fail_it(app, job):
    worker = HandWorker(app)
    task = job.submit(range(600))
    worker.dispatch()
    crowds = []
    while not task.status().failed:
        runs = worker.settle_and_claim(free_threads=600)
        crowds.append(len(runs))
        worker.settle_and_claim([run._replace(outcome=Outcome.DIED, payload="killed") for run in runs])
    assert crowds == [600, 300, 37, 4, 1, 1]
    assert [item.data for item in task.items("failed")] == [0]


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


def test_a_busy_process_keeps_one_until_it_has_room_and_holds_no_other_process_back(app, url, job):
    busy, idle = HandWorker(app), HandWorker(app)
    job.submit(range(10))
    runs = busy.settle_and_claim(free_threads=10)
    died_in_a_crowd(url, suspect := job.submit([0], priority=1))
    other = job.submit(range(20))
    assert busy.settle_and_claim(free_threads=20) == busy.settle_and_claim(runs[:6], free_threads=20) == []
    assert tasks_of(idle.settle_and_claim(free_threads=15)) == [other.id] * 15
    assert tasks_of(busy.settle_and_claim(runs[6:8], free_threads=20)) == [suspect.id]
    assert tasks_of(busy.settle_and_claim(free_threads=20)) == [other.id]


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


def test_a_process_that_waits_to_run_one_alone_claims_from_no_other_queue(app, url, job):
    other = app.job("other", queue="other")(lambda item, ctx: None)
    worker = HandWorker(app)
    task = job.submit(range(2))
    runs = worker.settle_and_claim(free_threads=1)
    query(url, "UPDATE fanout.queue SET crowd = 1 WHERE owner IS NULL")
    other.submit([0])
    assert worker.settle_and_claim(free_threads=7) == []
    assert tasks_of(worker.settle_and_claim(runs, free_threads=8)) == [task.id]
