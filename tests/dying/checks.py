"""What the tests of dying ask of a fleet."""

from collections import Counter
from contextlib import closing, contextmanager

import psycopg2

APP = "tests.dying.app:app"
SHORT_LEASE = 2
ENDLESS_LEASE = 3600  # Whatever recovers under this lease does so with no lapse.
PATIENCE = 90  # Seconds to wait for a task, on a busy machine.


def runs(fleet, task):
    """How often each item's handler started, by key."""
    return Counter(line["key"] for line in fleet.notes("start", task))


def assert_all_succeed_with_no_retry(fleet, task, total):
    status = task.wait(PATIENCE)
    assert (status.state, status.total, status.succeeded) == ("completed", total, total)
    assert {record.attempts for record in task.items()} == {1}
    assert fleet.closes(task) == 1


def assert_each_runs_once(fleet, task, total):
    assert_all_succeed_with_no_retry(fleet, task, total)
    assert list(runs(fleet, task).values()) == [1] * total


def setbacks(fleet, task):
    """The task's events about runs that went wrong, as (key, type, message)."""
    return fleet.query(
        """SELECT data ->> 'key', data ->> 'type', data ->> 'message' FROM fanout.event
           WHERE task_id = %s AND kind = 'log' AND data ->> 'type' <> 'log' AND data ->> 'level' <> 'info'
           ORDER BY number""",
        [task.id],
    )


def claims(fleet):
    return fleet.query("SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL")[0][0]


def reclaimed_workers(fleet):
    return sum(value for (value,) in fleet.query("SELECT value FROM fanout.counter WHERE name = 'reclaimed_workers'"))


def backends_waiting_on(fleet, event):
    rows = fleet.query(
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = %s", [event]
    )
    return [pid for (pid,) in rows]


@contextmanager
def holding(fleet, statement):
    """Keep a statement's locks for the length of the block."""
    with closing(psycopg2.connect(fleet.url)) as connection:
        connection.cursor().execute(statement)
        yield
