"""Events in Python, and the place that each subscriber keeps."""

import threading

import pytest

from fanout_core import Event, InvalidInput, NotFound, Task
from fanout_core.api.watching.following import Follower
from fanout_core.store.task import events
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.watching.support import add_logs


def test_events_start_with_the_present_and_end_after_on_finish(app, job):
    finishing = threading.Event()
    job.on_finish(lambda task: finishing.wait(60) and "summed")
    task = job.submit([{"log": ["hello"]}, {"fail_times": 1}, {"permanent": "bad"}])
    stream = task.events()
    first = next(stream)
    assert isinstance(first, Event)
    assert (first.kind, first.data["state"], first.data["total"]) == ("progress", "pending", 3)
    seen = []
    with inline_worker(app):
        for event in stream:
            seen.append(event)
            if event.kind == "state" and event.data["state"] == "completed":
                assert not task.status().done
                finishing.set()
    assert [event.data["state"] for event in seen if event.kind == "state"] == ["processing", "completed"]
    assert {(e.data["key"], e.data["type"], e.data["message"]) for e in seen if e.kind == "log"} == {
        ("0", "log", "hello"),
        ("1", "retry", "RuntimeError: attempt 1 went wrong"),
        ("2", "failed", "bad"),
    }
    assert (seen[-1].kind, seen[-1].data["result"], seen[-1].data["failed"]) == ("done", "summed", 1)

    logs = [event for event in seen if event.kind == "log"]
    later = list(task.events(after=logs[0].id))
    assert [event.kind for event in later] == ["progress", "log", "log", "done"]
    assert later[1:3] == logs[1:]
    assert later[0].data["state"] == "completed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "missed", "first_line"),
    [(None, [], 7), (6, [], 7), (5, [1], 7), (0, [6], 7), (9000, [], 9001), (10**12, [None], 7)],
)
def test_a_gap_is_announced_by_reset(url, job, after, missed, first_line):
    task = job.submit([1])
    add_logs(url, task.id, range(1, 10_004))
    task.cancel()  # A line and two more events.
    seen = list(task.events(after))
    assert [event.kind for event in seen[: 2 + len(missed)]] == ["progress", *["reset"] * len(missed), "log"]
    assert [event.data["missed"] for event in seen if event.kind == "reset"] == missed
    assert [event.data["message"] for event in seen if event.kind == "log"] == [
        *range(first_line, 10_004),
        "the task was cancelled",
    ]
    assert query(url, "SELECT count(*) FROM fanout.event") == [(10_000,)]


def test_a_stale_reading_never_takes_progress_back(app, job):
    task, db = job.submit(range(3)), app.backend.db
    worker = HandWorker(app)
    worker.dispatch()
    readings = []
    for outcome in worker.settle_and_claim(free_threads=3):
        readings.append(events.read(db, int(task.id), None))
        worker.settle_and_claim([outcome])
    readings.append(events.read(db, int(task.id), None))

    follower = Follower(None)
    seen = [event for index in (1, 0, 2, 1, 0, 2, 3) for event in follower.advance(readings[index])]
    assert [(event.kind, event.data["succeeded"]) for event in seen] == [
        ("progress", 1),
        ("progress", 2),
        ("state", 3),
        ("done", 3),
    ]


def test_a_flood_of_log_lines_leaves_the_history(url, app, job, api):
    task = job.submit(range(3))
    worker = HandWorker(app)
    worker.dispatch()
    first, second, _ = worker.settle_and_claim(free_threads=3)
    query(url, "UPDATE fanout.task SET sampled_at = sampled_at - interval '1 minute'")
    worker.settle_and_claim([first])
    add_logs(url, task.id, range(10_000))
    worker.settle_and_claim([second])
    points = api.get(f"/tasks/{task.id}/history").json()["points"]
    assert (points[0]["succeeded"], points[-1]["succeeded"]) == (1, 2)
    assert points[0]["at"] < points[-1]["at"]
    worker.db.close()


@pytest.mark.parametrize("method", [Task.events, Task.items])
def test_a_stream_raises_if_its_task_is_deleted(url, job, method):
    stream = method(job.submit([1]))
    next(stream)
    query(url, "DELETE FROM fanout.task")
    with pytest.raises(NotFound):
        next(stream)


@pytest.mark.parametrize("after", [-1, "7", 1.5, True, 2**63])
def test_a_wrong_resume_point_is_refused_at_once(job, after):
    with pytest.raises(InvalidInput, match="after must be"):
        job.submit([1]).events(after)
