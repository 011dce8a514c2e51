"""Ordinary Dramatiq actors on `app.broker`."""

import threading
import time
from contextlib import closing

import dramatiq
import pytest
import sqlalchemy
from dramatiq_pg import PostgresBroker

from fanout_core import Fanout
from fanout_core.runtime.broker import dispatcher
from fanout_core.store.connection import listener
from fanout_core.store.run import claims
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.support.waiting import wait_until


def states(url):
    return [state for (state,) in query(url, "SELECT state::text FROM fanout.queue")]


def test_a_stock_worker_runs_actors_in_order_of_priority_and_sending(app):
    seen = []
    later = dramatiq.actor(lambda text: seen.append(text), actor_name="later", broker=app.broker, priority=10)
    sooner = dramatiq.actor(lambda text: seen.append(text), actor_name="sooner", broker=app.broker)
    app.broker.enqueue_many(later.message(number) for number in range(1500))
    for text in ("nul \0", "中文"):
        sooner.send(text=text)

    worker = dramatiq.Worker(app.broker, worker_threads=1, worker_timeout=50)
    worker.start()
    try:
        app.broker.join("default", timeout=60_000)
        worker.join()
    finally:
        worker.stop()
    assert isinstance(app.broker, PostgresBroker)
    assert seen == ["nul \0", "中文", *range(1500)]


def test_a_delay_is_a_due_time_in_the_row_in_any_time_zone(url):
    query(url, f"ALTER DATABASE \"{query(url, 'SELECT current_database()')[0][0]}\" SET timezone = 'Asia/Shanghai'")
    ran = []
    with closing(Fanout(url)) as app:
        actor = dramatiq.actor(lambda name: ran.append((name, time.time())), actor_name="note", broker=app.broker)
        actor.send_with_options(args=("tomorrow",), delay=86_400_000)
        actor.send_with_options(args=("soon",), delay=300)
        [(due,)] = query(url, "SELECT min(due_at) FROM fanout.queue")
        with inline_worker(app):
            wait_until(lambda: ran)
    assert [(name, at >= due.timestamp()) for name, at in ran] == [("soon", True)]
    waiting = "SELECT round(extract(epoch FROM due_at - now()) / 3600) FROM fanout.queue WHERE state = 'queued'"
    assert query(url, waiting) == [(24,)]


def test_retries_are_exact_and_end_in_a_dead_letter(app, url):
    runs = []

    @dramatiq.actor(broker=app.broker, max_retries=3, min_backoff=1, max_backoff=5)
    def flaky(number):
        runs.append(number)
        raise dramatiq.Retry

    with inline_worker(app):
        app.broker.enqueue_many(flaky.message(number) for number in range(100))
        app.broker.join("default", timeout=60_000)
    assert sorted(runs) == sorted([*range(100)] * 4)
    assert states(url) == ["rejected"] * 100


def test_the_same_message_id_runs_once(app, url):
    runs = []
    once = dramatiq.actor(lambda: runs.append(1), actor_name="once", broker=app.broker)
    message = once.send()
    app.broker.enqueue(message)
    with inline_worker(app):
        app.broker.join("default", timeout=60_000)
        app.broker.enqueue(message)
        app.broker.join("default", timeout=60_000)
    assert (runs, states(url)) == ([1], ["done"])


def test_the_queues_cap_applies_to_actors(app):
    app.queue("pair", concurrency=2)
    both, running, peaks = threading.Barrier(2, timeout=30), [], []

    @dramatiq.actor(broker=app.broker, queue_name="pair", max_retries=0)
    def meet():
        running.append(1)
        both.wait()
        peaks.append(len(running))
        running.pop()

    app.broker.enqueue_many(meet.message() for _ in range(40))
    with inline_worker(app):
        app.broker.join("pair", timeout=60_000)
    assert (len(peaks), max(peaks)) == (40, 2)


def test_pipelines_async_actors_and_results(app):
    @dramatiq.actor(broker=app.broker, store_results=True)
    async def add(a, b):
        return a + b

    with inline_worker(app):
        pipe = dramatiq.pipeline([add.message(1, 2), add.message(10)], broker=app.broker).run()
        assert pipe.get_result(block=True, timeout=60_000) == 13


def test_an_unknown_actor_waits_and_an_undecodable_message_is_rejected(app, url):
    known = dramatiq.actor(lambda: None, actor_name="known", broker=app.broker)
    app.broker.enqueue(known.message().copy(actor_name="newer"))
    broken = known.send()
    query(url, "UPDATE fanout.queue SET message = '{}' WHERE message_id = %s", [broken.message_id])
    known.send()
    with inline_worker(app):
        wait_until(lambda: sorted(states(url)) == ["done", "queued", "rejected"])
        with pytest.raises(dramatiq.QueueJoinTimeout):
            app.broker.join("default", timeout=10)
    app.broker.flush_all()
    assert states(url) == []


def test_a_message_can_be_part_of_the_callers_transaction(app, url):
    actor = dramatiq.actor(lambda: None, actor_name="noop", broker=app.broker)
    engine = sqlalchemy.create_engine(sqlalchemy.make_url(url).set(drivername="postgresql+psycopg2"))
    with engine.connect() as connection:
        app.broker.enqueue(actor.message(), connection=connection)
        connection.rollback()
        app.broker.enqueue(actor.message(), connection=connection)
        connection.commit()
    engine.dispose()
    assert states(url) == ["queued"]


def test_middleware_sees_every_message_of_a_task(app):
    seen = []

    class Watcher(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            seen.append((message.actor_name, len(message.encode()) < 1024))
            if message.args[1] == 1:
                raise dramatiq.middleware.SkipMessage

    app.broker.add_middleware(Watcher())
    job = app.job("watched")(lambda item, ctx: None)
    job.on_finish(lambda task: None)
    task = job.submit(["x" * 60_000] * 2)
    with inline_worker(app):
        task.wait(60)
    assert seen == [(f"watched.{role}", True) for role in ("manager", "child", "child", "on_finish")]
    assert [item.error for item in task.items()] == [None, "a Dramatiq middleware skipped or refused its message"]


@pytest.mark.parametrize("cue", ["a notification", "a claim"])
def test_a_worker_looks_once_more_for_work_that_was_not_announced(app, monkeypatch, cue):
    monkeypatch.setattr(dispatcher, "_POLL", 3600)
    app.queue("open", concurrency=None)
    job = app.job("work", queue="open")(lambda item, ctx: None)
    real, looked, late = claims.settle_and_claim, threading.Event(), []

    def submit_just_after_a_look(db, owner, outcomes, asks, *rest):
        reply = real(db, owner, outcomes, asks, *rest)
        if asks and looked.is_set() and not late:
            late.append(job.submit([1]))
        looked.set()
        return reply

    monkeypatch.setattr(claims, "settle_and_claim", submit_just_after_a_look)
    monkeypatch.setattr(listener.Listener, "_run", lambda self, stop: stop.close())
    with inline_worker(app):
        session = app.broker.session
        assert looked.wait(30)
        if cue == "a claim":
            job.submit([0])
        session.dispatcher.wake("" if cue == "a claim" else "open")
        wait_until(lambda: late)
        assert late[0].wait(10).succeeded == 1


def test_a_message_with_a_bad_time_limit_is_rejected_and_harms_no_thread(app, url):
    actor = dramatiq.actor(lambda: None, actor_name="plain", broker=app.broker)
    with inline_worker(app, threads=1):
        actor.send_with_options(time_limit="5000")
        wait_until(lambda: states(url) == ["rejected"])
        actor.send()
        wait_until(lambda: sorted(states(url)) == ["done", "rejected"])


@pytest.mark.slow
def test_200_queues_keep_all_threads_busy_and_share_their_statements(app, monkeypatch):
    """The benchmark `queues` measures the rate and the idle cost that follow from this."""
    real, asked, all_busy = claims.settle_and_claim, [], threading.Barrier(8, timeout=30)

    def count_queues(db, owner, outcomes, asks, *rest):
        asked.append(len(asks))
        return real(db, owner, outcomes, asks, *rest)

    monkeypatch.setattr(claims, "settle_and_claim", count_queues)
    jobs = [app.job(f"job_{n}", f"queue_{n}")(lambda item, ctx: all_busy.wait()) for n in range(200)]
    tasks = [job.submit([1]) for job in jobs]
    with inline_worker(app, threads=8):
        assert [status.succeeded for status in app.wait(tasks, 60)] == [1] * 200
        assert len(asked) < 4 * 200  # Each task has a manager and a child, to claim and to settle.
        wait_until(lambda: len(asked) > 1 and min(asked[-2:]) >= 200, message="idle looks at all queues at once")
