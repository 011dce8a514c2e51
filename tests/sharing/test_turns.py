"""Fair turns and priority. One thread runs the items, so the order of the runs is the order of the claims."""

import threading

import pytest

from fanout_core.api import operating
from tests.sharing.watching import queue
from tests.support.waiting import wait_until


class Turns:
    """A job whose items each wait for `allow`, and the tasks that they belonged to."""

    def __init__(self, app, gate):
        self.app, self.order, self._permits = app, [], threading.Semaphore(0)
        app.queue("default", concurrency=1)

        @app.job("turn")
        def turn(item, ctx):
            self.order.append(ctx.task_id)
            while not (self._permits.acquire(timeout=0.05) or gate.is_set()):
                pass

        self.submit = turn.submit

    def allow(self, count):
        """Let that many runs end, and return the tasks of those that start in their place."""
        wait_until(lambda: self.order)
        before = len(self.order)
        self._permits.release(count)
        wait_until(lambda: len(self.order) == before + count)
        return self.order[before:]

    def wait_for_dispatch(self):
        wait_until(lambda: queue(self.app).control == 0, timeout=90)


@pytest.fixture
def turns(app, start, gate):
    turns = Turns(app, gate)
    start(threads=2)
    return turns


@pytest.mark.slow
def test_ten_items_behind_100_000_take_turns_at_once(turns):
    big = turns.submit(range(100_000))
    turns.allow(20)
    small = turns.submit(range(10))
    turns.wait_for_dispatch()
    order = turns.allow(20)
    assert (order.count(small.id), order.count(big.id)) == (10, 10)
    assert small.id in order[:2]


def test_a_task_that_was_paused_for_long_does_not_take_over(turns):
    paused = turns.submit(range(500))
    turns.allow(3)
    paused.pause()
    busy = turns.submit(range(500))
    turns.wait_for_dispatch()
    assert set(turns.allow(100)) == {busy.id}
    paused.resume()
    turns.wait_for_dispatch()
    order = turns.allow(20)
    assert (order.count(paused.id), order.count(busy.id)) == (10, 10)


def test_a_reopened_task_does_not_take_over(turns):
    reopened = turns.submit(range(500))
    turns.allow(3)
    reopened.cancel()
    busy = turns.submit(range(500))
    turns.wait_for_dispatch()
    assert set(turns.allow(100)) == {busy.id}
    reopened.retry_failed()
    turns.wait_for_dispatch()
    assert turns.allow(20).count(reopened.id) == 10


def test_a_higher_priority_goes_first(app, turns, gate):
    operating.set_queue(app, "default", 0)
    low, usual, high = (turns.submit(range(5), priority=priority) for priority in (-1, 0, 7))
    turns.wait_for_dispatch()
    gate.set()
    operating.reset_queue(app, "default")
    low.wait(30)
    assert turns.order == [high.id] * 5 + [usual.id] * 5 + [low.id] * 5
