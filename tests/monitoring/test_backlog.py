"""Readings stop counting a large backlog early, and stay right past that point."""

from contextlib import closing

import psycopg2
import pytest

from fanout_core.store.operation import overview
from tests.support.postgres import query


def add_task(url, items, priority=0, age="0", due_in=None):
    """A dispatched task, written straight to the tables. Its item rows are left out, since no reading uses them."""
    query(
        url,
        """WITH task AS (
               INSERT INTO fanout.task (job, queue, priority, params, remote, has_finish, state, frozen, total)
               VALUES ('job', 'work', %(priority)s, '{}', false, false, 'processing', true, %(items)s) RETURNING id)
           INSERT INTO fanout.queue
               (message_id, queue_name, actor_name, task_id, position, priority, rank, mtime, due_at)
           SELECT fanout.message_id(id, n), 'work', 'job.child', id, n, %(priority)s, n,
               now() - %(age)s::interval, now() + %(due_in)s::interval
           FROM task, generate_series(0, %(items)s - 1) n""",
        {"items": items, "priority": priority, "age": age, "due_in": due_in},
    )


def rows_read(url):
    """How many rows of messages and of tasks a full reading touches, as the server counts them."""
    with closing(psycopg2.connect(url)) as connection:
        cursor = connection.cursor()

        class Executor:
            def rows(self, sql, values=None):
                cursor.execute(sql, values)
                return cursor.fetchall()

        for read in (overview.queues, overview.limits, overview.workers, overview.task_counts):
            read(Executor())
        cursor.execute(
            """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
               WHERE relnamespace = 'fanout'::regnamespace AND relkind IN ('r', 'i')"""
        )
        return cursor.fetchone()[0]


def test_a_large_backlog_and_a_long_history_are_not_read(app, worker, url):
    query(url, "ALTER TABLE fanout.queue SET (autovacuum_enabled = off); ANALYZE")
    assert rows_read(url) < 100
    add_task(url, 40_000)
    query(
        url,
        """INSERT INTO fanout.task (job, queue, priority, params, remote, has_finish, state, closed_at)
           SELECT 'job', 'work', 0, '{}', false, false, 'completed', now() - interval '2 days'
           FROM generate_series(1, 20000)""",
    )
    assert 10_000 <= rows_read(url) < 10_200
    query(url, "ANALYZE")
    assert 10_000 <= rows_read(url) < 10_200


def test_depth_is_exact_and_the_oldest_is_found_behind_a_large_backlog(app, worker, url):
    add_task(url, 12_000)
    add_task(url, 5, priority=-1, age="2 hours")
    add_task(url, 30, due_in="1 hour")
    assert len(worker.settle_and_claim(free_threads=3)) == 3
    add_task(url, 200, due_in="-1 second")
    [queue] = overview.queues(app.backend.db)
    assert (queue.ready, queue.delayed, queue.running, queue.demand) == (12_202, 30, 3, 4)
    assert queue.oldest_wait == pytest.approx(7200, abs=300)


def test_a_large_backlog_in_backoff_is_no_demand(app, worker, url):
    add_task(url, 100_500, due_in="1 hour")
    [queue] = overview.queues(app.backend.db)
    assert (queue.ready, queue.delayed, queue.demand) == (0, 100_500, 0)


def test_work_is_seen_behind_the_messages_of_a_task_that_is_being_paused(app, worker, url):
    add_task(url, 16_000, priority=1)
    query(url, "SELECT fanout.control_task(id, 'pause') FROM fanout.task")
    add_task(url, 2)
    [queue] = overview.queues(app.backend.db)
    assert (queue.ready, queue.items_left, queue.demand) == (2, 2, 3)
