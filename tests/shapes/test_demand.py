"""Autoscalers and alerts see no work in an item that sleeps or waits, and one call in a batch."""

from contextlib import closing

from fanout_core.model.states import Outcome
from fanout_core.store.operation import overview
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def load(app, name):
    return next(queue for queue in overview.queues(app.backend.db) if queue.name == name)


def test_sleepers_and_waiting_parents_are_no_demand_and_no_stall_until_they_wake(app, url):
    app.queue("default", concurrency=None)
    app.queue("parts", concurrency=None, per_group=5)
    part = app.job("part", "parts")(lambda item, ctx: ctx.sleep("days", 86400))
    whole = app.job("whole")(lambda item, ctx: ctx.map("parts", part, [1]))
    with inline_worker(app):
        whole.submit(range(20))
        wait_until(lambda: (load(app, "default").delayed, load(app, "parts").delayed) == (20, 20))
    query(url, "UPDATE fanout.clock SET moved_at = moved_at - interval '9 hours'")
    query(url, "UPDATE fanout.queue SET mtime = mtime - interval '9 hours'")
    for queue in overview.queues(app.backend.db):
        assert (queue.demand, queue.ready, queue.oldest_wait, queue.stalled_for, queue.items_left) == (0, 0, 0, 0, 20)

    query(url, "UPDATE fanout.queue SET due_at = now() WHERE queue_name = 'parts'")
    assert (load(app, "parts").ready, load(app, "parts").demand) == (20, 5)  # The tree is one group.
    for subtask in app.tasks(parent="1"):
        subtask.cancel()
    assert (load(app, "parts").demand, load(app, "default").demand) == (0, 1)  # One thread wakes them all.


def test_a_group_that_sleeps_adds_no_room_for_another(app):
    app.queue("default", concurrency=None, per_group=3)
    job = app.job("job")(lambda item, ctx: None)
    worker = HandWorker(app)
    with closing(worker.db):
        job.submit(range(3), group="asleep")
        runs = worker.settle_and_claim(free_threads=8)
        worker.settle_and_claim([run._replace(outcome=Outcome.PARKED, payload=None, delay=3600) for run in runs])
        job.submit(range(50), group="awake")
    assert (load(app, "default").delayed, load(app, "default").demand) == (3, 3)


def test_a_batch_wants_one_thread_even_with_no_worker_left(app, url):
    app.queue("default", concurrency=None, per_group=2)
    job = app.job("job", batch=30)(lambda items, ctx: items)
    worker = HandWorker(app)
    with closing(worker.db):
        task, _ = job.submit(range(100), group="a"), job.submit(range(2), group="b")
        assert (load(app, "default").ready, load(app, "default").demand) == (102, 3)
        query(url, "UPDATE fanout.allowance SET per_group = NULL")
        assert load(app, "default").demand == 5
        assert len(worker.settle_and_claim(free_threads=1)) == 30
    assert (load(app, "default").demand, overview.workers(app.backend.db)[0].running) == (5, 1)
    query(url, "UPDATE fanout.allowance SET per_group = 2")
    assert task.waiting() is None  # Its group has room for another call.

    # Past 10,000, the ready items are counted from their tasks.
    query(url, "UPDATE fanout.allowance SET per_group = NULL; DELETE FROM fanout.worker")
    large = job.submit(range(15_000))
    for _ in range(15):
        query(url, "SELECT fanout.dispatch_batch(t, 1000) FROM fanout.task t WHERE id = %s", [large.id])
    assert 505 <= load(app, "default").demand <= 510
