"""Submitting, steering and collecting over HTTP."""

import csv
import io
import json

import openpyxl
import pytest

from fanout_core import Item
from fanout_core.supervisor.inline import inline_worker
from tests.support.by_hand import HandWorker


def upload(api, name, content, **fields):
    return api.post("/tasks/upload", data={"job": "scripted", **fields}, files={"file": (name, content)})


def test_a_task_is_submitted_steered_and_collected(app, api):
    broken = {"b"}

    @app.job("seen")
    def seen(item, ctx):
        if item.key in broken:
            raise FileNotFoundError(item.key)
        return [ctx.remote, ctx.params, item.data]

    items = [{"data": None}, {"key": "b", "data": "\ud800\0"}]
    new = {"job": "seen", "items": items, "params": {"n": 1}, "key": "once", "priority": 2, "max_failed": "50%"}
    answer = api.post("/tasks", content=json.dumps(new), headers={"Content-Type": "application/json"})
    assert (answer.status_code, answer.json()["total"], answer.json()["priority"]) == (202, 2, 2)
    path, task = answer.headers["location"], app.task(answer.json()["id"])
    assert api.post("/tasks", json=new | {"items": []}).status_code == 409
    assert api.post("/tasks", content=json.dumps(new), headers=answer.request.headers).json()["id"] == task.id
    assert api.post("/tasks", json=new | {"items": [], "params": {}}).status_code == 409

    assert api.post(f"{path}/retry").status_code == 409
    assert api.post(f"{path}/pause").json()["state"] == "paused"
    assert api.post(f"{path}/resume").json()["state"] == "pending"
    with inline_worker(app):
        assert task.wait(60).failed == 1
        broken.clear()
        api.post(f"{path}/retry").raise_for_status()
        task.wait(60)
    assert api.get(path).json() == task.status().as_dict() | {"waiting": None}
    expected = [[True, {"n": 1}, None], [True, {"n": 1}, "\ud800\0"]]
    assert [item["result"] for item in api.get(f"{path}/items").json()["items"]] == expected
    assert [json.loads(line)["result"] for line in api.get(f"{path}/results").text.splitlines()] == expected
    assert api.get(f"{path}/results?state=failed").content == b""

    other = api.post("/tasks", json={"job": "seen", "items": [{"data": 1}]}).headers["location"]
    assert api.post(f"{other}/cancel").json()["cancelled"] == 1


def test_errors_name_the_field(app, api):
    good = {"job": "scripted", "items": []}
    for change, field, text in [
        ({"job": "typo"}, "job", "known jobs: scripted"),
        ({"job": "Bad Name"}, "job", "pattern"),
        ({"items": None}, "items", "must be given its items"),
        ({"items": [{"data": 1}, {"data": 2, "key": 7}]}, "items[1].key", "string"),
        ({"items": [{"key": "a"}]}, "items[0].data", "required"),
        ({"items": [{"key": "a", "data": 1}] * 2}, "items", "'a' occurs twice"),
        ({"items": [{"data": "x" * 2**22}]}, "items", "over the limit"),
        ({"items": [{"data": float("nan")}]}, "items", "not JSON"),
        ({"items": [{"data": 1}] * 200_001}, "items", "at most 200000"),
        ({"params": [1]}, "params", "dictionary"),
        ({"key": "nul\0"}, "key", "NUL"),
        ({"priority": 2**31}, "priority", "less than"),
        ({"max_failed": "lots"}, "max_failed", "5%"),
        ({"max_failed": [1]}, "max_failed", "whole number"),
        ({"itmes": []}, "itmes", "not permitted"),
    ]:
        answer = api.post("/tasks", content=json.dumps(good | change), headers={"Content-Type": "application/json"})
        assert (answer.status_code, answer.json()["field"]) == (422, field)
        assert text in answer.json()["detail"]

    for body in (b'{"job": ', b"[" * 100_000, b"\xff\xfe\xfd", b"9" * 5000):
        assert api.post("/tasks", content=body, headers={"Content-Type": "application/json"}).status_code == 400
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert "Content-Type" in api.post("/tasks", content=json.dumps(good), headers=as_curl_sends_it).json()["detail"]
    assert api.get("/tasks?state=done").json()["field"] == "state"
    assert {api.get(f"/tasks/{wrong}").status_code for wrong in ("1", "x", "9" * 30, "%00")} == {404}
    assert list(app.tasks()) == []


def test_rows_and_references_over_http(app, api):
    assert upload(api, "a.csv", b"id,dose\n,mg\np1,2.5\n", rows="1,3-").status_code == 202
    assert [item.data for item in app.task("1").items()] == [{"id": "p1", "dose": "2.5"}]
    assert upload(api, "a.csv", b"id\n1\n", rows="x").json()["field"] == "rows"
    assert upload(api, "a", b"TY  - JOUR\nTI  - Bees\nER  - \n", format="references").status_code == 202
    assert [item.data["title"] for item in app.task("2").items()] == ["Bees"]


def test_a_file_is_submitted_whole_or_not_at_all(app, api):
    table = "编号,名称\r\n007,样本\r\n".encode("gbk")
    answer = upload(api, "表.csv", table, key_column="编号", encoding="gbk", params='{"n": 1}', sheet="", key="")
    assert (answer.status_code, answer.json()["params"]) == (202, {"n": 1})
    assert [(i.key, i.data) for i in app.task("1").items()] == [("007", {"编号": "007", "名称": "样本"})]

    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["wrong"])
    for row in (["name"], ["right"]):
        (book["Second"] if "Second" in book else book.create_sheet("Second")).append(row)
    book.save(saved)
    assert upload(api, "book.xlsx", saved.getvalue(), sheet="Second").status_code == 202
    assert [item.data for item in app.task("2").items()] == [{"name": "right"}]

    for answer, field, text in [
        (upload(api, "a.jsonl", b'1\n2\n{"a":\n'), "items", "a.jsonl, line 3"),
        (upload(api, "a.csv", b"id\n1\n1\n", key_column="id"), "items", "line 3: the key '1' occurs twice"),
        (upload(api, "a.xlsx", b"not a workbook"), "items", "a.xlsx"),
        (upload(api, "a.csv", b"id\n1\n", encoding="nonsense"), "encoding", "nonsense"),
        (upload(api, "a.csv", b"id\n1\n", params="{"), "params", "JSON"),
        (upload(api, "a.csv", b"id\n1\n", params="[]"), "params", "dict"),
        (api.post("/tasks/upload", data={"job": "scripted", "file": "a.csv"}), "file", "file"),
    ]:
        assert (answer.status_code, answer.json()["field"]) == (422, field)
        assert text in answer.json()["detail"]
    assert len(list(app.tasks())) == 2


def test_markup_and_formulas_stay_text(app, job, api):
    script, formula = "<script>alert(1)</script>", "=SUM(1,2)"
    task = job.submit([Item(formula, formula), Item(script, {"permanent": formula}), Item("汉字", script)])
    with inline_worker(app):
        task.wait(60)

    def download(format, kind):
        answer = api.get(f"/tasks/{task.id}/results", params={"format": format})
        assert answer.headers["content-disposition"] == f'attachment; filename="scripted-{task.id}.{format}"'
        assert (kind in answer.headers["content-type"], answer.headers["x-content-type-options"]) == (True, "nosniff")
        return answer.content

    assert [json.loads(line)["key"] for line in download("jsonl", "ndjson").splitlines()] == [formula, script, "汉字"]
    rows = list(csv.DictReader(io.StringIO(download("csv", "text/csv").decode("utf-8-sig"))))
    assert [(row["key"], row["echo"], row["error"]) for row in rows] == [
        (f"'{formula}", f"'{formula}", ""),
        (script, "", f"'{formula}"),
        ("汉字", script, ""),
    ]
    sheet = openpyxl.load_workbook(io.BytesIO(download("xlsx", "spreadsheetml"))).active
    assert [cell.data_type for row in sheet for cell in row if cell.value == formula] == ["s"] * 5
    page = api.get(f"/tasks/{task.id}/items", params={"q": script})
    assert (page.headers["content-type"], len(page.json()["items"])) == ("application/json", 2)


def test_an_operator_sees_and_changes_caps_and_limits(app, job, api, request):
    app.limit("llm", concurrency=5, rate="600/minute")
    job.submit(range(4))
    worker = HandWorker(app)
    request.addfinalizer(worker.db.close)
    worker.dispatch()
    worker.settle_and_claim(free_threads=3)

    def bounds(answer):
        return [answer.json().get(name) for name in ("concurrency", "source", "rate")]

    assert [(each["name"], each["description"]) for each in api.get("/jobs").json()] == [
        ("scripted", "Does what each item says.")
    ]
    assert [each["running"] for each in api.get("/workers").json()] == [3]
    assert [(q["name"], q["running"], q["ready"], q["concurrency"]) for q in api.get("/queues").json()] == [
        ("work", 3, 1, 10)
    ]
    assert 'fanout_queue_demand{queue="work"} 4' in api.get("/metrics").text

    assert bounds(api.patch("/queues/work", json={"concurrency": 3})) == [3, "operator", None]
    assert worker.settle_and_claim(free_threads=1) == []
    assert bounds(api.patch("/queues/work", json={"concurrency": None})) == [None, "operator", None]
    assert bounds(api.post("/queues/work/reset")) == [10, "code", None]
    assert bounds(api.patch("/limits/llm", json={"rate": "2/second"})) == [5, "code", 2]
    assert bounds(api.patch("/limits/llm", json={"concurrency": None})) == [None, "operator", 2]
    assert bounds(api.post("/limits/llm/reset")) == [5, "code", 600]

    assert api.patch("/limits/llm", json={"rate": "fast"}).json()["field"] == "rate"
    assert api.patch("/queues/work", json={}).json()["field"] == "concurrency"
    assert api.patch("/queues/typo", json={"concurrency": 1}).status_code == 404


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_no_page_loads_from_elsewhere(api, path):
    assert api.get(path).status_code == 404
