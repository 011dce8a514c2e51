"""The same from the command line and over HTTP."""

import json

import pytest

from fanout_core import Item
from tests.support.app import follow_script
from tests.watching.support import serving


@pytest.fixture
def job(app, start):
    @app.job("work", backoff=0.01)
    def work(item, ctx):
        ctx.step("look", lambda: "seen")
        return follow_script(item, ctx) | {"remote": ctx.remote}

    work.items(lambda params: [Item("listed", 1 / params.get("divisor", 1))])
    start()
    return work


def test_commands(app, job, fleet, tmp_path):
    task = job.submit([Item("a", 1), Item("bad", {"permanent": "no \x1b[2J good"})], params={"x": 1, "y": 2}, key="k")
    task.wait(60)
    (tmp_path / "more.csv").write_text("id,text\na,one\nb,two\n")
    reading = ["--items", "more.csv", "--key-column", "id"]
    assert "other data under the key 'a'" in fleet.run("add", task.id, *reading).stderr
    assert fleet.run("add", task.id, *reading, "--changed", "keep").stdout.startswith(
        f"Added 1 item. Task {task.id} is"
    )
    task.wait(60)
    assert fleet.run("redo", task.id, "a", "bad", "--refresh", "look").stdout.startswith("2 items will run again.")
    assert task.wait(60).succeeded == 2

    shown = fleet.run("item", task.id, "bad").stdout
    assert 'step       look = "seen"' in shown and "\x1b" not in shown
    assert shown.count("Attempt 1 failed at") == shown.count("in follow_script") == 2

    again = fleet.run("submit", "work", *reading, "--key", "k", "--param", "x:=1", "--param", "y:=2")
    assert (again.returncode, again.stdout) == (1, "")
    assert f"the key 'k' belongs to task {task.id}" in again.stderr

    copy = app.task(fleet.run("rerun", task.id, "--param", "y:=3", "--sample", 0, "--budget", "usd=2").stdout.strip())
    assert (copy.params, copy.wait(60).total) == ({"x": 1, "y": 3}, 3)
    assert fleet.run("delete", task.id).stdout == f"Task {task.id} is deleted.\n"
    assert list(app.tasks()) == [copy]

    unlisted = job.submit(params={"divisor": 0})
    unlisted.wait(60)
    assert "1 / params.get" in fleet.run("status", unlisted.id).stdout


def test_routes(app, job):
    odd = "../a b?&\u2028"
    task = job.submit([Item(odd, {"permanent": "no good"})], params={"x": 1}, key="k", priority=2)
    task.wait(60)
    with serving(app) as api:

        def post(action, status=200, **request):
            answer = api.post(f"/tasks/{task.id}/{action}", **request)
            assert answer.status_code == status, answer.text
            task.wait(60)
            return answer.json()

        def rerun(**request):
            copy = app.task(post("rerun", 202, **request)["id"])
            status = copy.wait(60)
            return status.params, status.priority, copy.item("listed").result["remote"]

        assert post("add")["changed"] is None
        assert rerun() == rerun(json={"params": {"x": 1}}) == ({"x": 1}, 2, False)
        assert rerun(json={"params": {}, "priority": 0}) == ({}, 0, True)

        many = [{"key": f"{n:0>1000}", "data": n} for n in range(20)]
        addition = {"items": [*many, {"key": "listed", "data": 0}]}
        assert "other data under the key 'listed'" in post("add", 409, json=addition)["detail"]
        assert post("add", 422, json=addition | {"changed": "merge"})["field"] == "changed"
        assert post("add", json=addition | {"changed": "keep"})["changed"] == 20
        assert (
            post(
                "add/upload",
                files={"file": ("more.csv", "id\nb\nlisted\n")},
                data={"key_column": "id", "changed": "replace"},
            )["changed"]
            == 2
        )
        assert task.item("b").result["remote"] is True
        assert post("redo", json={"keys": [odd, *(each["key"] for each in many)], "refresh": ["look"]})["changed"] == 21
        assert "'nope'" in post("redo", 404, json={"keys": ["nope"]})["detail"]
        post("retry?cancelled=false")
        item = api.get(f"/tasks/{task.id}/item", params={"key": odd}).json()
        assert item == json.loads(json.dumps(task.item(odd).as_dict()))
        assert (item["steps"], [run["error"] for run in item["history"]]) == ({"look": "seen"}, ["no good"] * 3)

        body = {"job": "work", "params": {"x": 1}, "key": "k", "items": [{"data": 1}]}
        answer = api.post("/tasks", json=body)
        assert answer.status_code == 409 and "other items" in answer.json()["detail"]

        unlisted = job.submit(params={"divisor": 0})
        unlisted.wait(60)
        assert "ZeroDivisionError" in api.get(f"/tasks/{unlisted.id}/failed-runs").json()["runs"][0]["traceback"]
        assert [api.delete(f"/tasks/{task.id}").status_code for _ in range(2)] == [204, 404]
