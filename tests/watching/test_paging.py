"""Cursors, filters, search and grouped failures."""

import pytest

from fanout_core import Item, ItemState
from fanout_core.store.task import browsing
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.watching.support import pages

TOTAL = 25_000  # Several of the stretches that one statement looks through.


@pytest.fixture
def task(url, app, job):
    """Two items running, and the rest a mix whose rare states lie far apart."""
    task = job.submit(Item(f"doc-{n}", {"n": n}) for n in range(TOTAL))
    worker = HandWorker(app)
    worker.settle_and_claim(worker.settle_and_claim(free_threads=1))
    assert [claim.position for claim in worker.settle_and_claim(free_threads=3)] == [-1, 0, 1]
    worker.db.close()
    query(
        url,
        """UPDATE fanout.item SET state = 'succeeded', result = json_build_object('text', 'Page "' || position || '"')
           WHERE position > 1 AND position % 5000 > 10;
           UPDATE fanout.item SET state = 'failed',
               error = CASE WHEN position % 5000 = 3 THEN 'HTTP 404' ELSE 'cannot open /data/' || key END
           WHERE position % 5000 IN (3, 4, 5);
           UPDATE fanout.item SET error = 'HTTP 503' WHERE position % 5000 = 6;
           UPDATE fanout.item SET state = 'cancelled', result = NULL WHERE position = 24999;
           UPDATE fanout.task SET (succeeded, failed, cancelled) = (
               SELECT count(*) FILTER (WHERE state = 'succeeded'), count(*) FILTER (WHERE state = 'failed'), 1
               FROM fanout.item)""",
    )
    return task


def keys(api, task, **params):
    return [item["key"] for page in pages(api, f"/tasks/{task.id}/items", **params) for item in page["items"]]


@pytest.mark.slow
def test_pages_of_each_state_agree_with_the_python_interface(api, task):
    for state in (None, *ItemState):
        expected = [item.key for item in task.items(state)]
        filtered = {"state": state.value} if state else {}
        assert expected and keys(api, task, limit=1000 if len(expected) > 100 else 2, **filtered) == expected, state
    running = api.get(f"/tasks/{task.id}/items?state=processing&limit=2").json()
    assert [(item["state"], item["attempts"]) for item in running["items"]] == [("processing", 1)] * 2


def test_search_and_failure_groups_with_bounded_work(api, task, monkeypatch):
    monkeypatch.setattr(browsing, "_SCAN_SECONDS", 0)
    found = pages(api, f"/tasks/{task.id}/items", q='PAGE "24000"')
    assert [item["key"] for page in found for item in page["items"]] == ["doc-24000"]
    assert len(found) > 10
    monkeypatch.undo()

    assert keys(api, task, q="DOC-24999") == keys(api, task, q="24999", state="cancelled") == ["doc-24999"]
    assert keys(api, task, q="http 503") == [f"doc-{n}" for n in range(6, TOTAL, 5000)]
    assert keys(api, task, q="http 503", state="failed") == []
    assert [keys(api, task, q=text) for text in ("%", "_", "\0", "' OR 1=1 --")] == [[]] * 4

    failures = api.get(f"/tasks/{task.id}/failures").json()
    assert failures == {
        "groups": [
            {"error": "cannot open /data/{key}", "count": 10, "example_key": "doc-4"},
            {"error": "HTTP 404", "count": 5, "example_key": "doc-3"},
        ],
        "counted": 15,
        "failed": 15,
    }
    assert [len(keys(api, task, error=group["error"], limit=3)) for group in failures["groups"]] == [10, 5]


def test_search_knows_every_case_and_errors_are_grouped_without_their_numbers(url, job, api):
    task = job.submit(
        [Item("Mu\u0308ller (a).pdf"), Item("b", "ΟΔΟΣ müller"), *(Item(str(n)) for n in range(995, 1005))]
    )
    assert keys(api, task, q="MÜLLER") == ["Mu\u0308ller (a).pdf", "b"]
    assert (keys(api, task, q="οδος"), keys(api, task, q="R (A)."), keys(api, task, q="m.ller")) == (
        ["b"], ["Mu\u0308ller (a).pdf"], [],
    )  # fmt: skip
    assert [keys(api, task, key=key) for key in ("1000", "100", "Mu\u0308ller (a).pdf")] == [
        ["1000"], [], ["Mu\u0308ller (a).pdf"],
    ]  # fmt: skip

    query(
        url,
        """UPDATE fanout.item SET state = 'failed', error = CASE
               WHEN position < 2 THEN 'no answer in 30 s' WHEN position < 4 THEN 'HTTP 50' || position
               ELSE format('row %s of req_%s, at %s.5', key, md5(key), gen_random_uuid()::text || ' ' || position) END;
           UPDATE fanout.task SET failed = 12""",
    )
    groups = {group["error"]: group["count"] for group in api.get(f"/tasks/{task.id}/failures").json()["groups"]}
    assert groups == {"row {n} of req_{n}, at {n} {n}": 8, "no answer in 30 s": 2, "HTTP 502": 1, "HTTP 503": 1}
    assert {error: len(keys(api, task, error=error)) for error in groups} == groups


def test_large_results_shorten_a_page_and_lose_nothing(url, job, api):
    task = job.submit(range(5))
    query(url, "UPDATE fanout.item SET result = to_json(repeat('x', 3000000) || 'end'), result_bytes = 3000005")
    assert [len(page["items"]) for page in pages(api, f"/tasks/{task.id}/items")] == [2, 2, 1]
    assert keys(api, task, q="xend") == list("01234")


def test_items_that_are_still_being_listed_are_not_shown(url, job, api):
    task = job.submit(range(5))
    query(url, "UPDATE fanout.task SET frozen = false, total = 0")
    assert pages(api, f"/tasks/{task.id}/items") == [{"items": [], "next_cursor": None}]


def test_tasks_come_newest_first_whatever_is_submitted_meanwhile(app, job, api):
    other = app.job("other")(lambda item, ctx: None)
    submitted = [(other if n == 2 else job).submit([1]) for n in range(6)]
    submitted[1].pause()

    def ids(**params):
        return [[task["id"] for task in page["tasks"]] for page in pages(api, "/tasks", **params)]

    assert ids(limit=3) == [["6", "5", "4"], ["3", "2", "1"]]
    assert (ids(job="other"), ids(state="paused"), ids(job="other", state="paused")) == ([["3"]], [["2"]], [[]])
    cursor = api.get("/tasks?limit=4").json()["next_cursor"]
    job.submit([1])
    rest = api.get("/tasks", params={"cursor": cursor}).json()["tasks"]
    assert [(task["id"], task["waiting"]["reason"]) for task in rest] == [("2", "paused"), ("1", "no_worker")]
