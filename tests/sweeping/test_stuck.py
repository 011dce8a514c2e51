"""Guarantee 10: a task that waits for a good reason is untouched, and any other is ended."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from fanout_core.api import operating
from fanout_core.model.states import Outcome
from fanout_core.store.operation import workers
from fanout_core.store.run import steps
from fanout_core.supervisor.inline import inline_worker
from fanout_core.upkeep import Report
from tests.support.waiting import wait_until
from tests.sweeping.scene import HOUR


def assert_untouched(scene):
    before = scene.snapshot()
    assert scene.sweep() == Report()
    assert scene.snapshot() == before


def assert_ended(scene, task, why):
    assert why in scene.sweep().force_closed[task.id]
    assert (task.status().state, scene.closes(task)) == ("failed", ["failed"])
    assert why in task.status().error


def test_an_old_task_that_moves_is_untouched(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 5)
    for _ in range(3):
        worker.settle_and_claim(worker.settle_and_claim(free_threads=1))
        scene.pass_time(1.9 * HOUR)
        assert_untouched(scene)
    scene.pass_time(0.2 * HOUR)
    assert_ended(scene, task, "the queue main is not moving")


def test_a_paused_task_is_untouched_and_its_clock_starts_again_when_it_is_resumed(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 3)
    workers.leave(scene.db, worker.owner.worker)
    task.pause()
    scene.pass_time(100 * HOUR)
    assert_untouched(scene)
    task.resume()
    assert_untouched(scene)


def test_a_backoff_spares_a_task_until_it_has_been_due_for_two_hours(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    [run] = worker.settle_and_claim(free_threads=1)
    worker.settle_and_claim([run._replace(outcome=Outcome.RETRY, payload="busy", delay=5 * HOUR)])
    workers.leave(scene.db, worker.owner.worker)
    scene.pass_time(4 * HOUR)
    assert_untouched(scene)
    scene.pass_time(2 * HOUR)
    assert_untouched(scene)
    scene.sql("SELECT fanout.promote_due('main')")
    assert_untouched(scene)
    scene.pass_time(1.1 * HOUR)
    assert_ended(scene, task, "no live worker runs plain.child on the queue main")


def test_a_long_run_spares_its_task_and_those_behind_it_only_within_its_timeout(scene):
    worker = scene.worker()
    running = scene.dispatched(worker, scene.slow, 2)
    assert len(worker.settle_and_claim(free_threads=2)) == 2
    behind = scene.dispatched(worker, scene.plain, 1)
    scene.pass_time(7 * HOUR)
    assert_untouched(scene)
    scene.pass_time(3.5 * HOUR)
    assert_ended(scene, running, "passed its timeout")
    assert behind.status().state == "failed"


def test_a_manager_that_lists_within_its_timeout_is_untouched(scene):
    worker = scene.worker()
    scene.quick.submit(params={"count": 3})
    assert len(worker.settle_and_claim(free_threads=1)) == 1
    scene.pass_time(0.9 * HOUR)
    assert scene.sweep(stuck_after=60) == Report()


def test_a_task_whose_worker_is_busy_with_another_queue_is_untouched(scene):
    worker = scene.worker()
    scene.dispatched(worker, scene.elsewhere, 1)
    assert len(worker.settle_and_claim(free_threads=1)) == 1
    scene.dispatched(worker, scene.plain, 1)
    scene.pass_time(7 * HOUR)
    assert_untouched(scene)


@pytest.fixture
def starved(scene):
    """A task that has waited three hours behind one of higher priority, and the worker that is busy with that."""
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    scene.slow.submit(range(5), priority=1)
    worker.dispatch()
    scene.pass_time(3 * HOUR)
    worker.settle_and_claim(worker.settle_and_claim(free_threads=1))
    return task, worker


def test_a_task_behind_a_moving_queue_is_untouched(scene, starved):
    assert_untouched(scene)


def test_a_moving_queue_spares_no_task_if_no_worker_knows_the_job(scene, starved):
    task, worker = starved
    scene.forget_job(worker, "plain")
    assert_ended(scene, task, "no live worker runs plain.child on the queue main")


def test_a_short_gap_between_workers_does_not_end_a_long_wait(scene, starved):
    workers.leave(scene.db, starved[1].owner.worker)
    assert_untouched(scene)


def test_nor_does_a_short_gap_between_the_workers_that_know_the_job(scene, starved):
    task, worker = starved
    assert_untouched(scene)
    scene.forget_job(worker, "plain")
    assert_untouched(scene)
    scene.pass_time(2.1 * HOUR)
    worker.settle_and_claim(worker.settle_and_claim(free_threads=1))
    assert_ended(scene, task, "no live worker")


def test_a_worker_that_has_just_started_gets_its_chance(scene):
    scene.plain.submit([1])
    scene.pass_time(12 * HOUR)
    scene.worker()
    assert_untouched(scene)


def test_an_operators_cap_of_0_holds_a_task_even_with_no_worker(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    operating.set_queue(scene.app, "main", 0)
    workers.leave(scene.db, worker.owner.worker)
    scene.pass_time(50 * HOUR)
    assert_untouched(scene)
    operating.reset_queue(scene.app, "main")
    assert_untouched(scene)
    scene.pass_time(2.1 * HOUR)
    assert_ended(scene, task, "no live worker")


@pytest.mark.parametrize("cause", ["a limit of 0", "a Retry-After", "a slow rate", "a slow holder", "a held-up holder"])
def test_waiting_for_a_limit_does_not_spend_the_timeout(scene, cause):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    [waiter] = worker.settle_and_claim(free_threads=1)
    if cause == "a limit of 0":
        operating.set_limit(scene.app, "api", concurrency=0)
        assert scene.ask_limit(worker, "api", waiter) == 0
    elif cause == "a Retry-After":
        assert scene.ask_limit(worker, "api", waiter, hold=6 * HOUR) == 0
    elif cause == "a slow rate":
        operating.set_limit(scene.app, "api", rate="1/day")
        assert scene.ask_limit(worker, "api", waiter) == 1
        assert scene.ask_limit(worker, "api", waiter) == 0
    else:
        scene.dispatched(worker, scene.elsewhere if cause == "a slow holder" else scene.plain, 1)
        [holder] = worker.settle_and_claim(free_threads=1)
        assert scene.ask_limit(worker, "outer", holder, waiter) == 1
        if cause == "a held-up holder":
            operating.set_limit(scene.app, "api", concurrency=0)
            assert scene.ask_limit(worker, "api", holder) == 0
    scene.pass_time(5 * HOUR)
    assert_untouched(scene)
    scene.sql("DELETE FROM fanout.limit_line")
    scene.pass_time(2.1 * HOUR)
    assert_ended(scene, task, "passed its timeout")


def test_a_run_that_has_just_come_through_a_long_wait_for_a_limit_is_untouched(scene):
    worker = scene.worker()
    scene.dispatched(worker, scene.plain, 1)
    [run] = worker.settle_and_claim(free_threads=1)
    scene.pass_time(5 * HOUR)
    assert scene.ask_limit(worker, "api", run) == 1
    scene.ask_limit(worker, "api")
    assert_untouched(scene)


def test_a_busy_limit_does_not_spare_a_run_that_never_took_it(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    worker.settle_and_claim(free_threads=1)
    scene.pass_time(3 * HOUR)
    scene.dispatched(worker, scene.elsewhere, 1)
    assert scene.ask_limit(worker, "api", *worker.settle_and_claim(free_threads=1)) == 1
    assert scene.sweep().force_closed.keys() == {task.id}


def test_a_limit_whose_holder_hangs_spares_no_task(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 2)
    assert scene.ask_limit(worker, "api", *worker.settle_and_claim(free_threads=2)) == 1
    scene.pass_time(3 * HOUR)
    assert_ended(scene, task, "passed its timeout")


@pytest.mark.parametrize(("dead_for", "state"), [(20, "processing"), (3 * HOUR, "failed")])
def test_a_run_counts_until_its_worker_was_last_seen(scene, dead_for, state):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.slow, 1)
    worker.settle_and_claim(free_threads=1)
    scene.pass_time(4 * HOUR)
    scene.lose(worker, dead_for)
    assert scene.sweep().reclaimed_workers == 1
    assert task.status().state == state


def test_a_force_close_keeps_results_revokes_claims_and_can_be_retried(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.quick, 5)
    good, bad = sorted(worker.settle_and_claim(free_threads=2), key=lambda run: run.position)
    [hung] = worker.settle_and_claim(
        [good._replace(payload='"kept"'), bad._replace(outcome=Outcome.FAILED)], free_threads=1
    )
    assert worker.save_step(hung, "parse", "1")
    scene.pass_time(3 * HOUR)
    assert_ended(scene, task, "ended by the sweeper after no progress for 108")

    worker.settle_and_claim([hung._replace(payload='"late"')])
    assert [item.state for item in task.items()] == ["succeeded", "failed", "cancelled", "cancelled", "cancelled"]
    with inline_worker(scene.app):
        status = task.wait(30)
        assert (status.succeeded, status.failed, status.cancelled, status.result) == (1, 1, 3, "failed")
        assert steps.load(scene.db, [(int(task.id), hung.position, "parse", None, False)]) == [steps.Found("1")]
        task.retry_failed()
        worker.settle_and_claim([hung._replace(payload='"late"')])
        status = task.wait(30)
    assert (status.state, status.error, status.result) == ("completed", None, "completed")
    assert [item.result for item in task.items()] == ["kept", 1, 2, 3, 4]


@pytest.mark.parametrize("items", [None, [], range(11_000)])
def test_a_task_that_no_worker_ever_took_is_ended_and_then_so_is_its_on_finish(scene, items):
    task = scene.quick.submit(items, params={"count": 2})
    scene.pass_time(2.1 * HOUR)
    assert_ended(scene, task, "no live worker runs quick.manager on the queue main")
    assert task.status().cancelled == len(items or [])
    assert not task.status().done

    scene.pass_time(2.1 * HOUR)
    assert list(scene.sweep().abandoned_on_finish) == [task.id]
    status = task.wait(5)
    assert status.state == "failed"
    assert "no live worker runs quick.on_finish" in status.finish_error
    assert scene.sql("SELECT * FROM fanout.queue") == []


def test_a_cancel_that_waits_for_a_hung_item_ends_as_cancelled(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 3)
    worker.settle_and_claim(free_threads=1)
    task.cancel()
    scene.pass_time(3 * HOUR)
    assert list(scene.sweep().force_closed) == [task.id]
    status = task.status()
    assert (status.state, status.cancelled) == ("cancelled", 3)
    assert "sweeper" in status.error


def waiting_for_locks(scene):
    return scene.sql("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")


def test_two_sweepers_never_overwrite_the_close_by_the_last_child(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    [run] = worker.settle_and_claim(free_threads=1)
    scene.pass_time(3 * HOUR)
    with ThreadPoolExecutor(2) as pool, closing(psycopg2.connect(scene.url)) as child:
        child.cursor().execute(
            "SELECT fanout.settle(ARRAY[%s::uuid], ARRAY[%s], ARRAY[%s], '{0}', '{succeeded}', '{1}', '{}')", run[:3]
        )
        sweeps = [pool.submit(scene.sweep) for _ in range(2)]
        wait_until(lambda: len(waiting_for_locks(scene)) == 2)
        child.commit()
        assert [each.result() for each in sweeps] == [Report(), Report()]
    assert scene.closes(task) == ["completed"]
    assert task.status().error is None


def test_two_sweepers_and_a_last_child_that_comes_too_late_close_once(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    runs = worker.settle_and_claim(free_threads=1)
    scene.pass_time(3 * HOUR)
    with ThreadPoolExecutor(3) as pool, closing(psycopg2.connect(scene.url)) as blocker:
        blocker.cursor().execute("SELECT fanout.lock_queue('main')")
        sweeps = [pool.submit(scene.sweep) for _ in range(2)]
        wait_until(lambda: len(waiting_for_locks(scene)) == 2)
        settling = pool.submit(worker.settle_and_claim, runs)
        wait_until(lambda: len(waiting_for_locks(scene)) == 3)
        blocker.commit()
        settling.result()
        assert sorted(len(each.result().force_closed) for each in sweeps) == [0, 1]
    assert scene.closes(task) == ["failed"]
    assert (task.status().succeeded, task.status().cancelled) == (0, 1)


def test_a_claim_that_is_under_way_saves_its_task(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 1)
    scene.pass_time(3 * HOUR)
    with ThreadPoolExecutor(1) as pool, closing(psycopg2.connect(scene.url)) as claimer:
        claimer.cursor().execute(
            "SELECT fanout.claim(%s, %s, %s, 'main', '{}', '{plain.child}', 1, 0, 0, NULL, false, '{}')", worker.owner
        )
        sweeping = pool.submit(scene.sweep)
        wait_until(lambda: waiting_for_locks(scene))
        claimer.commit()
        assert sweeping.result() == Report()
    assert [item.state for item in task.items()] == ["processing"]
