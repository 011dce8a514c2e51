"""Files sent over HTTP become items, and go when their last task does."""

import socket
from contextlib import closing
from pathlib import Path

import pytest

from fanout_core import Fanout, InvalidInput, Item, upkeep
from fanout_core.files import storage
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query
from tests.support.uploads import begin, declare_reader, upload
from tests.watching.support import serving


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    return tmp_path / "uploads"


@pytest.fixture
def job(root, app):
    return declare_reader(app)


def results(app, answer):
    task = app.task(answer.raise_for_status().json()["id"])
    task.wait(60)
    return {record.key: record.result or record.error for record in task.items()}


def kept(root):
    return sorted((root / entry.name).read_bytes() for entry in storage.walk(root))


def test_files_are_sent_resumed_added_to_shared_and_deleted(app, api, root):
    files = {"b/Größe <i>.TXT": b"two", "a.txt": b"one", "c.exe": b"", "b/.a.txt": b"", "empty.txt": b""}
    begun = begin(api, files).json()
    path, new = f"/uploads/{begun['id']}", {"job": "reader", "upload": begun["id"], "key": "once"}
    skipped = [{"name": "c.exe", "reason": "kind"}, {"name": "b/.a.txt", "reason": "hidden"}]
    assert (begun["files"], begun["bytes"], begun["skipped"]) == (3, 6, skipped)

    bodies = [(0, b"two"), (1, b"on"), (1, iter([b"on", b"e!"])), (2, b""), (4, b""), (0, b"TWO")]
    statuses = [api.put(f"{path}/files/{number}", content=body).status_code for number, body in bodies]
    assert statuses == [204, 422, 422, 404, 204, 204]
    with socket.create_connection(("127.0.0.1", api.base_url.port), timeout=30) as cut_off:
        cut_off.sendall(f"PUT {path}/files/1 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3\r\n\r\no".encode())
    assert api.get(path).json()["missing"] == [{"number": 1, "name": "a.txt", "size": 3}]
    early = api.post("/tasks", json=new)
    assert (early.status_code, "'a.txt'" in early.json()["detail"], list(app.tasks())) == (409, True, [])
    api.put(f"{path}/files/1", content=b"one").raise_for_status()

    with inline_worker(app):
        first = api.post("/tasks", json=new)
        expected = {"a.txt": ["one"], "b/Größe <i>.TXT": ["two"], "empty.txt": [""]}
        assert list(results(app, first).items()) == list(expected.items())
        task = f"/tasks/{first.json()['id']}"
        assert api.post("/tasks", json=new).headers["location"] == task
        assert api.get(f"{task}/uploads").json()["uploads"][0]["skipped"] == skipped

        more = upload(api, {"a.txt": b"other", "d.txt": b"three"})
        added = api.post(f"{task}/add", json={"upload": more, "changed": "keep"})
        expected["d.txt"] = ["three"]
        assert (added.json()["changed"], results(app, added)) == (1, expected)

        second = api.post(f"{task}/rerun")
        assert results(app, second) == expected
    api.delete(task).raise_for_status()
    assert upkeep.sweep(app.backend.db).deleted_uploads == 0
    assert kept(root) == [b"", b"one", b"other", b"three", b"two"]
    app.task(second.json()["id"]).delete()
    assert list(root.iterdir()) == []
    assert (api.get(path).status_code, api.post("/tasks", json=new).status_code) == (404, 404)


def test_the_sweeper_deletes_what_retention_frees_and_what_is_abandoned(url, app, api, root):
    used, abandoned, _recent = (upload(api, {"a.txt": text}) for text in (b"used", b"abandoned", b"recent"))
    app.task(api.post("/tasks", json={"job": "reader", "upload": used}).json()["id"]).cancel()
    query(url, f"UPDATE fanout.upload SET touched_at = now() - interval '25 h' WHERE id IN ('{used}', '{abandoned}')")
    assert upkeep.sweep(app.backend.db).lines() == ["Deleted 1 upload that no task uses."]
    assert kept(root) == [b"recent", b"used"]

    # A machine that lacks the disk leaves the files to one that has it.
    away = root.rename(root.with_name("away"))
    report = upkeep.sweep(app.backend.db, keep_days=0)
    assert (report.deleted_tasks, report.upload_problems) == (1, [f"there is no folder {root} here"])
    assert api.post("/tasks", json={"job": "reader", "upload": used}).status_code == 404
    away.rename(root)
    assert (upkeep.sweep(app.backend.db).deleted_uploads, kept(root)) == (1, [b"recent"])


def test_what_cannot_work_is_refused_before_a_file_is_sent(url, app, job, root, monkeypatch):
    for name, value in {"MAX_FILES": "3", "MAX_FILE_SIZE": "1M", "MAX_SIZE": "2M"}.items():
        monkeypatch.setenv(f"FANOUT_UPLOAD_{name}", value)
    app.job("plain")(lambda item, ctx: None)
    for files in ("pdf", [], 5, [".pdf", "/."]):
        with pytest.raises(InvalidInput, match="endings"):
            app.job("other", files=files)

    def refusal(sizes, job="reader"):
        answer = api.post("/uploads", json={"job": job, "files": [{"name": n, "size": s} for n, s in sizes]})
        assert answer.status_code == 422
        return "{field}: {detail}".format(**answer.json())

    with serving(app) as api:
        for name in ("../a.txt", "/a.txt", "a/../../b.txt", "a\\b.txt", "C:/a.txt", "a\0.txt", "a" * 1025, ""):
            assert refusal([("fine.txt", 1), (name, 1)]).startswith("files[1].name: ")
        assert "two files" in refusal([("a.txt", 1)] * 2)
        assert "takes: .txt" in refusal([("a.exe", 1)])
        assert "MAX_FILES allows 3" in refusal([(f"{n}.txt", 1) for n in range(4)])
        assert "MAX_FILE_SIZE allows 1,000,000" in refusal([("a.txt", 10**6 + 1)])
        assert "MAX_SIZE allows 2,000,000" in refusal([(f"{n}.txt", 10**6) for n in range(3)])
        assert "takes no uploaded files" in refusal([("a.txt", 1)], "plain")
        assert not root.exists()
        sent = upload(api, {"a.txt": b"x" * 10**6})
        for body in ({"job": "plain"}, {"job": "reader", "items": []}):
            assert api.post("/tasks", json=body | {"upload": sent}).json()["field"] == "upload"

    # A server without the job's code learns its endings from a worker.
    monkeypatch.delenv("FANOUT_UPLOADS")
    with inline_worker(app), closing(Fanout(url)) as bare, serving(bare) as api:
        job.submit([]).wait(60)
        assert {each["name"]: each["files"] for each in api.get("/jobs").json()} == {"plain": None, "reader": [".txt"]}
        assert (api.get("/uploads").json()["enabled"], begin(api, {"a.txt": b""}).status_code) == (False, 409)


def test_a_task_from_http_reads_only_uploaded_files(app, job, api, root):
    root.mkdir()
    own = root.with_name("own.txt")
    own.write_text("mine")
    Path(root, "link.txt").symlink_to(own)
    paths = [str(own), f"{root}/../own.txt", f"{root}/link.txt"]
    with inline_worker(app):
        asked = api.post("/tasks", json={"job": "reader", "items": [{"data": {"path": path}} for path in paths]})
        assert ["reads only under" in error for error in results(app, asked).values()] == [True] * 3
        local = job.submit([Item("own", {"path": own})])
        local.wait(60)
    assert [record.result for record in local.items()] == [["mine"]]
