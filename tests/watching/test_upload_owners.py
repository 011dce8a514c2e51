"""An upload belongs to the group of its first task."""

import pytest

from fanout_core import Item
from fanout_core.supervisor.inline import inline_worker
from tests.support.uploads import declare_reader, upload

REFUSAL = "is in an upload that no task of this task's group has"


@pytest.fixture
def job(app, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_UPLOADS", str(tmp_path / "uploads"))
    monkeypatch.setenv("FANOUT_DOCUMENTS_ROOT", str(tmp_path))  # As under `fanout dev`, it holds the uploads.
    return declare_reader(app)


def outcomes(task):
    task.wait(60)
    return [record.result or record.error for record in task.items()]


def test_another_groups_file_is_refused_however_it_is_named(app, job, api, tmp_path):
    app.job("bundled")(lambda item, ctx: ctx.read_document(item).text)
    app.job("parent")(lambda item, ctx: [each.result for each in ctx.map("read", job, [item.data]).items()])
    sent, unused = upload(api, {"a.txt": b"private"}), upload(api, {"a.txt": b"unused"})
    path = f"{tmp_path}/uploads/{sent}/0.txt"
    (tmp_path / "link.txt").symlink_to(path)

    def post(**body):
        return app.task(api.post("/tasks", json={"job": "reader"} | body).raise_for_status().json()["id"])

    with inline_worker(app):
        owner = post(upload=sent, group="acme")
        assert outcomes(owner) == [["private"]]
        assert outcomes(post(items=[{"data": {"path": path}}], group="acme")) == [["private"]]
        assert outcomes(app.submit("parent", [{"path": path}], group="acme")) == [[["private"]]]
        assert outcomes(app.submit("bundled", [path], group="acme")) == ["private"]

        own = upload(api, {"a.txt": b"own"})
        rival = post(upload=own, group="rival")
        names = [path, f"{tmp_path}/link.txt", path.replace(sent, f"{own}/../{sent}"), path.replace(sent, unused)]
        refused = [
            *outcomes(post(items=[{"data": {"path": name}} for name in names], group="rival")),
            *outcomes(job.submit([Item("a", {"path": path})])),
            *outcomes(app.submit("bundled", [path, f"uploads/{sent}/0.txt"], group="rival")),
        ]
        assert [REFUSAL in error for error in refused] == [True] * 7

        assert outcomes(rival) == [["own"]]
        for answer in (
            api.post("/tasks", json={"job": "reader", "upload": sent, "group": "rival"}),
            api.post(f"/tasks/{rival.id}/add", json={"upload": sent}),
        ):
            assert (answer.status_code, "another group" in answer.json()["detail"]) == (409, True)
        assert outcomes(owner.rerun(group="renamed")) == [["private"]]
