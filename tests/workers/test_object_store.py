"""Files on a disk and on a real S3 server. The tests that need the server are together, so that it starts once."""

import sys

import pytest

from fanout_core import files
from fanout_core.files import storage
from fanout_core.model.errors import FanoutError, InvalidInput
from fanout_core.supervisor.inline import inline_worker
from fanout_core.testing.throwaway import redirected
from fanout_workers import app as bundled
from fanout_workers.samples import make_pdf
from tests.support.uploads import declare_reader, upload
from tests.watching.support import serving

AWKWARD = ["a b/文 100%.pdf", "a*", "a::b#c?d", "a[1].pdf", "ab"]


def write(place, content):
    storage.make_folder(place.rpartition("/")[0])
    with storage.replacing(place) as file:
        file.write(content)


def read(place):
    with storage.local_copy(place) as path:
        return path.read_bytes()


def check_storage(top):
    folder = f"{top}/in"
    for name in AWKWARD:
        write(storage.join(folder, name), name.encode())
    write(f"{top}/in-private/x", b"")
    assert storage.walk(folder) == [storage.Entry(name, len(name.encode())) for name in AWKWARD]
    assert [read(f"{folder}/{name}").decode() for name in AWKWARD] == AWKWARD
    assert [storage.size(f"{top}/{name}") for name in ("in/ab", "in-private/x", "in", "gone")] == [2, 0, None, None]
    assert storage.is_inside(f"{folder}/ab", f"{folder}/") and not storage.is_inside(f"{top}/in-private/x", folder)

    large = bytes(range(256)) * 40_000  # Sent in two parts.
    write(f"{folder}/ab", large)
    with pytest.raises(ZeroDivisionError), storage.replacing(f"{folder}/ab") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert read(f"{folder}/ab") == large

    storage.remove(f"{folder}/a*")
    assert len(storage.walk(folder)) == len(AWKWARD) - 1
    for _ in range(2):
        storage.remove(folder)
    assert (storage.walk(folder), storage.walk(top)) == ([], [storage.Entry("in-private/x", 0)])
    with pytest.raises(FileNotFoundError):
        read(f"{folder}/ab")


def test_a_disk(tmp_path):
    check_storage(str(tmp_path))


@pytest.mark.slow
def test_an_object_store(bucket):
    check_storage(bucket)
    files.check_writable(f"{bucket}/out/results.csv")
    assert storage.walk(f"{bucket}/out") == []
    with pytest.raises(InvalidInput, match="it is a bucket"):
        files.check_writable(bucket)


@pytest.mark.parametrize(
    "url",
    ["s3://b/a/../c", "s3://b/a//c", "s3://", "s3://id:hunter2@b/a", "file:///tmp/a", "http://u:hunter2@127.0.0.1"],
)
def test_a_url_that_is_no_plain_object_is_refused(url):
    with pytest.raises(InvalidInput) as caught:
        storage.checked_url(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(FanoutError, match=r"pip install 'fanout-core\[s3\]'"):
        files.check_writable("s3://bucket/results.csv")


@pytest.mark.slow
def test_documents_come_from_a_bucket_or_an_upload_and_the_root_confines_http(bucket, url, monkeypatch):
    write(f"{bucket}/lab/papers/a b/文[1].pdf", make_pdf(["One"]))
    for name in ("lab/papers/b.txt", "lab/papers/c.xlsx", "lab/papers/.d.txt", "lab-private/e.txt"):
        write(f"{bucket}/{name}", b"Two")
    monkeypatch.setenv("FANOUT_UPLOADS", f"{bucket}/uploads")

    def run(**given):
        answer = api.post("/tasks", json={"job": "extract_documents", **given}).raise_for_status()
        (task := bundled.task(answer.json()["id"])).wait(60)
        return task, {record.key: record.error or record.result["text"] for record in task.items()}

    with redirected(bundled, url), serving(bundled) as api, inline_worker(bundled):
        task, texts = run(upload=upload(api, {"x/A.HTML": b"<p>Sent"}, "extract_documents"))
        assert texts == {"x/A.HTML": "Sent"}
        assert api.get(f"/tasks/{task.id}/document/file", params={"key": "x/A.HTML"}).text == "<p>Sent"
        assert "FANOUT_DOCUMENTS_ROOT" in run(params={"folder": f"{bucket}/lab"})[0].status().error
        monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", f"{bucket}/lab")
        task, texts = run(params={"folder": "papers"})
        assert (texts, task.status().result["names"]) == ({"a b/文[1].pdf": "One", "b.txt": "Two"}, ["c.xlsx"])
        shown = api.get(f"/tasks/{task.id}/document", params={"key": "a b/文[1].pdf", "find": "one"}).json()
        assert (len(shown["boxes"]), shown["note"]) == (1, None)
        files.write_results(task.items, f"{bucket}/out.csv")
        assert b",Two," in read(f"{bucket}/out.csv")
        assert "outside" in run(params={"folder": f"{bucket}/lab-private"})[0].status().error
        paths = {
            "../lab-private/e.txt": "`..`",
            f"{bucket}/uploads/../lab-private/e.txt": "`..`",
            f"{bucket}/lab-private/e.txt": "outside",
            __file__: "outside",
            "gone.txt": "does not exist",
        }
        errors = run(items=[{"key": path, "data": path} for path in paths])[1]
        assert [error for path, error in errors.items() if paths[path] not in error] == []


@pytest.mark.slow
def test_uploads_are_kept_in_a_bucket_until_their_task_is_deleted(bucket, app, monkeypatch):
    monkeypatch.setenv("FANOUT_UPLOADS", f"{bucket}/uploads")
    declare_reader(app)
    with serving(app) as api, inline_worker(app):
        sent = upload(api, {f"{name}.txt": name.encode() for name in AWKWARD})
        task = app.task(api.post("/tasks", json={"job": "reader", "upload": sent}).json()["id"])
        task.wait(60)
    assert {record.key: record.result for record in task.items()} == {f"{name}.txt": [name] for name in AWKWARD}
    assert len(storage.walk(f"{bucket}/uploads")) == len(AWKWARD)
    task.delete()
    assert storage.walk(bucket) == []
