"""Demand is what an autoscaler follows: above 0 whenever a worker is needed, and never more than can run."""

import dramatiq
import pytest

from fanout_core.api import operating
from fanout_core.model.states import Outcome
from fanout_core.store.operation import overview, workers
from tests.support.postgres import query
from tests.support.waiting import wait_until


@pytest.fixture
def demand(app, url):
    """The SQL function's answer, which the overview must share."""

    def read():
        [(total, named)] = query(url, "SELECT fanout.demand(), fanout.demand('{work}')")
        assert total == named
        assert sum(queue.demand for queue in overview.queues(app.backend.db)) == total
        return total

    return read


def retry(claim, delay):
    return claim._replace(outcome=Outcome.RETRY, payload="went wrong", delay=delay)


def test_an_empty_database_wants_nothing(demand):
    assert demand() == 0


def test_a_manager_counts_before_any_worker_has_declared_its_queue(job, demand):
    job.submit(range(100))
    assert demand() == 1


def test_a_backlog_counts_up_to_the_cap_and_managers_beyond_it(app, job, worker, demand):
    job.submit(range(100))
    worker.dispatch()
    assert demand() == 4
    assert len(worker.settle_and_claim(free_threads=3)) == 3
    assert demand() == 4
    job.submit(range(100))
    assert demand() == 5
    operating.set_queue(app, "work", None)
    assert demand() == 101


def test_it_falls_to_nothing_once_on_finish_has_ended(job, worker, demand):
    job.on_finish(lambda task: None)
    job.submit(range(3))
    worker.dispatch()
    first, *others = worker.settle_and_claim(free_threads=8)
    assert demand() == 3
    worker.settle_and_claim(others)
    assert demand() == 1
    worker.settle_and_claim([first])
    assert demand() == 1
    [finish] = worker.settle_and_claim(free_threads=8)
    assert demand() == 1
    worker.settle_and_claim([finish])
    assert demand() == 0


def test_a_retry_counts_only_once_it_is_due(job, worker, demand, url):
    job.submit(range(2))
    worker.dispatch()
    late, soon = worker.settle_and_claim(free_threads=8)
    worker.settle_and_claim([retry(late, 3600)])
    assert demand() == 1
    worker.settle_and_claim([retry(soon, 0.05)])
    wait_until(lambda: query(url, "SELECT 1 FROM fanout.queue WHERE due_at < now()"))
    assert demand() == 1
    worker.settle_and_claim(worker.settle_and_claim(free_threads=8))
    assert demand() == 0


def test_a_manager_in_backoff_does_not_count(job, worker, demand):
    job.submit(range(2))
    [manager] = worker.settle_and_claim(free_threads=1)
    worker.settle_and_claim([retry(manager, 3600)])
    assert demand() == 0


def test_a_dead_workers_claims_count_until_they_have_run(app, job, worker, demand, url):
    job.submit(range(2))
    worker.dispatch()
    worker.settle_and_claim(free_threads=8)
    query(url, "UPDATE fanout.worker SET expires_at = now()")
    assert overview.workers(app.backend.db) == []
    assert demand() == 2
    assert workers.reclaim(worker.db, worker.owner.worker) == 2
    assert demand() == 2


def test_a_paused_task_counts_only_what_still_runs(job, worker, demand):
    task = job.submit(range(100))
    worker.dispatch()
    running = worker.settle_and_claim(free_threads=1)
    task.pause()
    assert demand() == 1
    worker.settle_and_claim(running)
    assert demand() == 0
    task.resume()
    assert demand() == 1


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_a_task_whose_messages_are_not_all_removed_wants_one_thread(job, worker, demand, url, action):
    task = job.submit(range(5100))
    while not query(url, "SELECT 1 FROM fanout.task WHERE next_position = total"):
        worker.dispatch()
    # One batch is all that is removed if the caller dies, or if a handler raised PauseTask.
    query(url, "SELECT fanout.control_task(%s, %s)", [task.id, action])
    assert query(url, "SELECT count(*) FROM fanout.queue") == [(100,)]
    assert demand() == 1
    query(url, "SELECT fanout.clear_task(%s)", [task.id])
    assert demand() == 0


def test_a_cap_of_zero_wants_only_what_still_runs(app, job, worker, demand):
    job.submit(range(100))
    worker.dispatch()
    running = worker.settle_and_claim(free_threads=3)
    operating.set_queue(app, "work", 0)
    assert demand() == 3
    worker.settle_and_claim(running)
    assert demand() == 0


def test_ordinary_messages_count_up_to_the_default_cap_of_an_undeclared_queue(app, demand):
    actor = dramatiq.actor(lambda: None, actor_name="chore", queue_name="work", broker=app.broker)
    actor.send_with_options(delay=3_600_000)
    assert demand() == 0
    actor.send()
    assert demand() == 1
    for _ in range(11):
        actor.send()
    assert demand() == 10


def test_it_sums_the_named_queues_once_each(app, job, url):
    other = app.job("other", queue="elsewhere")(lambda item, ctx: None)
    job.submit([1])
    other.submit([1])
    other.submit([1])
    asked = [None, ["work"], ["elsewhere", "elsewhere"], ["work", "elsewhere"], ["unknown"], []]
    assert [query(url, "SELECT fanout.demand(%s)", [names])[0][0] for names in asked] == [3, 1, 2, 3, 0, 0]
