"""Changing a task after its submission."""

from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Request
from starlette.responses import Response

from fanout_core.api import Task
from fanout_core.api.submission import editing
from fanout_core.model.errors import InvalidInput
from fanout_core.model.states import Changed
from fanout_core.model.values import Item
from fanout_core.server import editing_models, models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.server.task_routes import accepted, described, items_in, items_in_file, upload_in

router = APIRouter(prefix="/tasks/{id}", tags=["tasks"], responses=problems(404, 409))

_EDITS: dict[str, Any] = {"response_model": editing_models.EditedTask, "responses": problems(400, 413)}
_ADDS: dict[str, Any] = _EDITS | {"response_model": editing_models.EditedTask | editing_models.AdditionPreview}

Preview = Annotated[bool, Query(description="Add nothing, and say which items are new, the same and changed.")]


@router.post("/add", **_ADDS)
def add_items(
    shared: Shared, task: FoundTask, new: editing_models.Addition | None = None, preview: Preview = False
) -> Json:
    """Add items or an upload's files, skipping those that the task has. With neither, the job lists again."""
    new, backend = new or editing_models.Addition(items=None, by_name=False), shared.app.backend
    if upload := upload_in(new.upload, new.items):
        if preview:
            return Json(editing.preview_upload(backend, task.status(), upload, by_name=new.by_name))
        return _edited(task, editing.add_upload(backend, task.status(), upload, new.changed, by_name=new.by_name))
    if new.items is not None:
        return _add(shared, task, items_in(new.items), new.changed, preview)
    if preview:
        raise InvalidInput("only given items have a preview, since a worker lists a job's own", "preview")
    return _edited(task, task.add(changed=new.changed, wait=False))


@router.post("/add/upload", **_ADDS)
def add_file(
    request: Request,
    shared: Shared,
    task: FoundTask,
    new: Annotated[editing_models.FileAddition, File()],
    preview: Preview = False,
) -> Json:
    """Add the items in a file. A bad row is reported with its line, and nothing is added."""
    return _add(shared, task, items_in_file(new, request), new.changed, preview)


@router.post("/redo", **_EDITS)
def redo_items(task: FoundTask, wanted: editing_models.Redo) -> Json:
    """Run these items again, whatever their outcome. If a key is unknown, none is."""
    return _edited(task, task.redo(wanted.keys, refresh=wanted.refresh))


@router.post("/rerun", status_code=202, response_model=models.Task, responses=problems(400, 413))
def rerun_task(shared: Shared, task: FoundTask, changes: editing_models.Rerun | None = None) -> Json:
    """Submit a new task on this task's items."""
    given = {name: getattr(changes, name) for name in changes.model_fields_set} if changes else {}
    number = editing.rerun(shared.app.backend, int(task.id), given, remote=True)
    return accepted(Task(shared.app.backend, number))


@router.delete("", status_code=204)
def delete_task(task: FoundTask) -> Response:
    """Delete a task that has ended, with all that is kept of it."""
    task.delete()
    return Response(status_code=204)


def _add(shared: Shared, task: Task, items: Iterable[Item], changed: Changed, preview: bool) -> Json:
    if preview:
        return Json(editing.preview(shared.app.backend, int(task.id), items))
    return _edited(task, editing.add(shared.app.backend, int(task.id), items, changed, remote=True))


def _edited(task: Task, changed: int | None) -> Json:
    return Json(described(task.status(), task.waiting()) | {"changed": changed})
