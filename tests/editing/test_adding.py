"""What `add` does about the items that a task has already."""

import pytest

from fanout_core import Conflict, InvalidInput, Item, PermanentError
from fanout_core.store.task import editing
from fanout_core.store.task.spooling import spooled
from tests.editing.support import counts, named
from tests.support.by_hand import HandWorker
from tests.support.postgres import query
from tests.support.uploads import declare_reader, upload
from tests.support.waiting import wait_until
from tests.watching.support import serving


def test_a_known_key_with_other_data_is_refused_kept_or_replaced(app, job, runs, start):
    start()
    task = job.submit([*named("abcdefg"), Item("bad", "bad")])
    closed = task.wait(60)
    more = [*(Item(key, "new") for key in ["bad", *"bcdefg"]), *named("az")]
    with pytest.raises(Conflict, match="under the keys 'bad', 'b', 'c', 'd', 'e' and 2 more, so nothing"):
        task.add(more)
    with pytest.raises(InvalidInput, match="changed must be one of refuse, replace, keep"):
        task.add(more, changed=True)
    assert task.status() == closed
    assert task.add(more, changed="keep") == 1
    assert counts(task.wait(60)) == ("completed", 9, 8, 1, 0)
    assert task.add([*more, *named("y")], changed="replace") == 8
    assert counts(task.wait(60)) == ("completed", 10, 10, 0, 0)
    assert [record.result[0] for record in task.items()] == ["a", *["new"] * 7, "z", "y"]
    assert (task.add(more, changed="replace"), runs["a"], runs["b"]) == (0, 1, 2)


def test_nothing_of_the_old_data_outlives_a_replacement(app, url, start, gate):
    """One item has failed, one runs, one sleeps, and one waits for a subtask."""
    began = []
    part = app.job("part")(lambda item, ctx: item.data == "new" or gate.wait())

    @app.job("work")
    def work(item, ctx):
        seen = ctx.step("read", lambda: item.data)
        if item.key == "maps":
            ctx.map("parts", part, [item.data])
        elif item.data == "old":
            began.append(item.key)
            if item.key == "fails":
                raise PermanentError("no good")
            gate.wait() if item.key == "runs" else ctx.sleep("long", 3600)
            ctx.step("late", lambda: "old")
        gate.wait()
        return [seen, ctx.step("late", lambda: item.data)]

    start()
    keys = ["fails", "runs", "sleeps", "maps"]
    task = work.submit(Item(key, "old") for key in keys)
    wait_until(lambda: len(began) == 3 and task.status().failed and task.item("sleeps").sleeps_until)
    wait_until(lambda: query(url, "SELECT 1 FROM fanout.parked"))
    assert task.add((Item(key, "new") for key in keys), changed="replace") == 4
    gate.set()
    assert counts(task.wait(60)) == ("completed", 4, 4, 0, 0)
    assert [record.result for record in task.items()] == [["new", "new"]] * 4
    assert [app.task(each).wait(60).state for each in task.item("maps").subtasks] == ["cancelled", "completed"]
    assert query(url, "SELECT DISTINCT version FROM fanout.item WHERE task_id = %s", [task.id]) == [(1,)]


def test_listed_items_with_no_keys_are_matched_by_their_data(app, job, start):
    listing = ["b", "c"]
    job.items(lambda params: list(listing))
    start()
    task = job.submit()
    task.wait(60)
    for listing[:], added in [("abc", 1), ("cab", 0), ("ccbca", 2), ("c", 0), ([Item("0", "b"), "b"], 1)]:
        assert task.add() == added
    assert counts(task.wait(60)) == ("completed", 6, 6, 0, 0)
    assert [record.result[0] for record in task.items()] == list("bcaccb")


def test_a_listing_with_other_data_follows_changed(app, job, start):
    listing = named("a")
    job.items(lambda params: listing)
    start()
    task = job.submit()
    task.wait(60)
    listing[:] = [Item("a", "new"), *named("b")]
    with pytest.raises(Conflict, match="other data under the key 'a'"):
        task.add()
    assert counts(task.wait(60)) == ("failed", 1, 1, 0, 0)
    assert (task.add(changed="keep"), task.item("a").data) == (1, "a")
    assert task.add(changed="replace") == 1
    assert (counts(task.wait(60)), task.item("a").result[0]) == (("completed", 2, 2, 0, 0), "new")


@pytest.mark.parametrize("digests_on_record", [True, False])
def test_uploads_differ_by_their_content(app, url, start, monkeypatch, tmp_path, digests_on_record):
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    declare_reader(app)
    start()
    files = {"a.txt": b"one", "b.txt": b"two"}
    with serving(app) as api:

        def post(path, files, **more):
            return api.post(path, json={"upload": upload(api, files), **more})

        task = app.task(post("/tasks", files, job="reader", key="k").json()["id"])
        task.wait(60)
        if not digests_on_record:
            query(url, "UPDATE fanout.upload_file SET digest = NULL")
        assert post("/tasks", files, job="reader", key="k").json()["id"] == task.id
        assert post(f"/tasks/{task.id}/add", files).json()["changed"] == 0
        files["b.txt"] = b"owt"
        assert post("/tasks", files, job="reader", key="k").status_code == 409
        assert "under the key 'b.txt'" in post(f"/tasks/{task.id}/add", files).json()["detail"]
        assert post(f"/tasks/{task.id}/add", files, changed="replace").json()["changed"] == 1
        task.wait(60)
        assert [record.result for record in task.items()] == [["one"], ["owt"]]
        assert post(f"/tasks/{task.id}/add", files).json()["changed"] == 0


def test_on_item_never_gets_an_old_outcome_with_new_data(app, job, start):
    had = []
    job.on_item(lambda record, connection: had.append((record.data, record.result[0])))
    worker = HandWorker(app)
    task = job.submit([Item("a", "old")])
    worker.settle_and_claim([run._replace(payload='["old"]') for run in worker.settle_and_claim(free_threads=1)])
    assert task.add([Item("a", "new")], changed="replace") == 1
    start()
    task.wait(60)
    assert had == [("new", "new")]


@pytest.mark.slow
def test_matching_many_items_takes_a_pass_and_not_one_for_each(app, url, job, fleet):
    """Comparing each with each would take many minutes here."""
    many = 40_000
    task = job.submit((Item(f"k{n}", n) for n in range(many)), key="k")
    assert job.submit((Item(f"k{n}", n) for n in reversed(range(many))), key="k") == task
    assert task.add((Item(f"k{n}", n * (n % 2)) for n in range(many)), changed="replace") == many // 2 - 1
    task.cancel()
    assert task.add((Item(f"k{n}", n % 7 + 0.5) for n in range(many)), changed="replace") == many
    task.cancel()
    task.retry_failed(refresh=["ask"])
    job.items(lambda params: [n % 7 + 0.5 for n in range(many + 3)])
    task.add()
    worker = HandWorker(app)
    worker.control.append("work.relister")
    [run] = worker.settle_and_claim(free_threads=1, children=False)
    with spooled(job.definition.lister({}), numbered=False) as listed:
        assert editing.add(app.backend.db, run.task_id, run.token, listed).changed == 3
