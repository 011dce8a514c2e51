"""What a sweep puts right: leases, missing messages, unfinished cancels and wrong counters."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psycopg2
import pytest

from fanout_core.model.states import Outcome
from fanout_core.store.operation import sweeping, workers
from fanout_core.store.task import tasks
from fanout_core.supervisor.inline import inline_worker
from fanout_core.upkeep import Report
from tests.sweeping.scene import HOUR


def finish(scene, task):
    with inline_worker(scene.app):
        return task.wait(30)


def test_a_lapsed_lease_is_reclaimed_and_spends_no_retry(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 3)
    worker.settle_and_claim(free_threads=2)
    scene.lose(worker)
    assert scene.sweep() == Report(reclaimed_workers=1, reclaimed_claims=2)
    assert finish(scene, task).succeeded == 3
    assert [item.attempts for item in task.items()] == [1, 1, 1]


def test_a_worker_that_renews_within_a_lease_of_the_sweeps_start_keeps_its_claims(scene, monkeypatch):
    """That is how every worker looks just after an outage of the database."""
    worker = scene.worker()
    scene.dispatched(worker, scene.plain, 1)
    worker.settle_and_claim(free_threads=1)
    scene.lose(worker, HOUR)

    def renew_soon(seconds):
        assert workers.renew(worker.db, worker.owner.worker, False, 30)
        time.sleep(seconds)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=renew_soon)
    monkeypatch.setattr("fanout_core.upkeep.sweeper.time", clock)
    assert scene.sweep() == Report()
    assert len(workers.claims_of(scene.db, worker.owner.process)) == 1


def test_claims_of_a_worker_whose_row_was_deleted_are_handed_back(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 2)
    worker.settle_and_claim(free_threads=2)
    scene.sql("DELETE FROM fanout.worker")
    assert scene.sweep() == Report(reclaimed_claims=2)
    assert finish(scene, task).succeeded == 2


def test_deleted_children_are_restored_and_the_task_completes(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.quick, 5)
    [running] = worker.settle_and_claim(worker.settle_and_claim(free_threads=1), free_threads=1)
    scene.sql("DELETE FROM fanout.queue WHERE position <> 3")
    scene.pass_time(3 * HOUR)
    assert scene.sweep() == Report(restored_messages=3)
    assert scene.sweep() == Report()
    worker.settle_and_claim([running])
    assert finish(scene, task).succeeded == 5
    assert sorted(scene.ran) == ["1", "2", "3", "4"]


def test_a_restored_child_keeps_its_backoff_and_its_attempt(scene):
    worker = scene.worker()
    scene.dispatched(worker, scene.plain, 1)
    [run] = worker.settle_and_claim(free_threads=1)
    worker.settle_and_claim([run._replace(outcome=Outcome.RETRY, payload="busy", delay=HOUR)])
    scene.sql("DELETE FROM fanout.queue")
    assert scene.sweep() == Report(restored_messages=1)
    assert scene.sql("SELECT attempt, due_at > now() + '50 min' FROM fanout.queue") == [(2, True)]


def test_items_that_are_not_dispatched_yet_are_left_to_a_restored_manager(scene):
    worker = scene.worker()
    scene.plain.submit(range(7500))
    for _ in range(6):
        worker.dispatch()
    assert scene.sweep() == Report()
    scene.sql("DELETE FROM fanout.queue WHERE position IN (-1, 0, 4999, 5000, 5999)")
    assert scene.sweep() == Report(restored_messages=5)
    assert scene.sql("SELECT count(*), min(position), max(position) FROM fanout.queue") == [(6001, -1, 5999)]


@pytest.mark.parametrize("items", [None, [], [1, 2]])
def test_a_deleted_manager_is_restored(scene, items):
    task = scene.quick.submit(items, params={"count": 2})
    scene.sql("DELETE FROM fanout.queue")
    assert scene.sweep() == (Report(closed=[task.id]) if items == [] else Report(restored_messages=1))
    status = finish(scene, task)
    assert (status.succeeded, status.result) == (0 if items == [] else 2, "completed")


def test_a_deleted_on_finish_is_restored(scene):
    task = scene.quick.submit([1])
    task.cancel()
    scene.sql("DELETE FROM fanout.queue")
    assert scene.sweep() == Report(restored_messages=1)
    assert finish(scene, task).result == "cancelled"


@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("pause", "paused")])
def test_a_cancel_or_pause_whose_caller_went_away_is_finished(scene, action, state):
    task = scene.plain.submit(range(11_000))
    tasks.control(scene.db, int(task.id), action)
    assert scene.sweep() == Report(cleared=[task.id])
    assert (task.status().state, tasks.clearing(scene.db)) == (state, [])


def test_a_cancel_that_waits_for_a_deleted_message_is_finished(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 2)
    worker.settle_and_claim(free_threads=1)
    task.cancel()
    scene.sql("DELETE FROM fanout.queue")
    assert scene.sweep() == Report(cleared=[task.id])
    assert (task.status().state, task.status().cancelled) == ("cancelled", 2)


@pytest.mark.parametrize("counted", [True, False])
def test_two_sweepers_close_once_a_task_whose_items_have_all_ended(scene, counted):
    task = scene.dispatched(scene.worker(), scene.plain, 3)
    scene.sql("DELETE FROM fanout.queue; UPDATE fanout.item SET state = 'succeeded'")
    scene.sql("UPDATE fanout.task SET succeeded = %s", 3 * counted)
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: scene.sweep(), range(2)))
    assert [each for report in reports for each in (report.closed if counted else report.recounted)] == [task.id]
    assert (scene.closes(task), task.status().succeeded) == (["completed"], 3)


def test_counters_that_are_too_high_are_lowered_before_they_close_the_task_early(scene):
    task = scene.dispatched(scene.worker(), scene.plain, 3)
    scene.sql("UPDATE fanout.task SET failed = 2")
    assert scene.sweep() == Report(recounted=[task.id])
    status = finish(scene, task)
    assert (status.succeeded, status.failed) == (3, 0)


def test_counts_taken_before_an_outcome_are_not_stored(scene):
    worker = scene.worker()
    task = scene.dispatched(worker, scene.plain, 3)
    seen = sweeping.audit(scene.db, int(task.id))
    worker.settle_and_claim(worker.settle_and_claim(free_threads=1))
    assert not sweeping.store_counts(scene.db, int(task.id), seen)
    assert task.status().succeeded == 1


def test_an_item_whose_row_was_deleted_counts_as_failed(scene):
    task = scene.dispatched(scene.worker(), scene.plain, 3)
    scene.sql("DELETE FROM fanout.item WHERE position = 1")
    assert scene.sweep() == Report(lost_items=1, recounted=[task.id])
    status = finish(scene, task)
    assert (status.state, status.succeeded, status.failed) == ("completed", 2, 1)
    assert sorted(scene.ran) == ["0", "2"]


@pytest.mark.slow
def test_a_task_that_stays_locked_is_reported_and_the_others_are_swept(scene):
    locked, _ = scene.plain.submit([1]), scene.plain.submit([1])
    scene.sql("DELETE FROM fanout.queue")
    with closing(psycopg2.connect(scene.url)) as forgotten:
        forgotten.cursor().execute("SELECT FROM fanout.task WHERE id = %s FOR UPDATE", [locked.id])
        report = scene.sweep()
    assert report.restored_messages == 1
    assert "lock timeout" in report.problems[locked.id]


@pytest.mark.slow
def test_sweeps_beside_a_busy_worker_find_nothing(scene):
    with inline_worker(scene.app):
        submitted = [scene.quick.submit(params={"count": count}) for count in (0, 1, 1200, 30)]
        submitted[2].pause()
        submitted[2].resume()
        while not all(task.status().done for task in submitted):
            assert scene.sweep() == Report()
    assert len(scene.ran) == 1231
