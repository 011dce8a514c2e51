"""Submitting, listing and steering tasks."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any
from uuid import UUID

from anyio import from_thread
from fastapi import APIRouter, File, HTTPException, Query, Request

from fanout_core import files
from fanout_core.api import Task
from fanout_core.api.submission import submitting, uploading
from fanout_core.api.submission.options import Options
from fanout_core.model.errors import InvalidInput
from fanout_core.model.parsing import NAME_LIMIT
from fanout_core.model.states import TaskState
from fanout_core.model.values import Item, TaskStatus, Waiting
from fanout_core.server import editing_models, models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.store.operation import waiting
from fanout_core.store.task import browsing
from fanout_core.store.task.tasks import TaskFilter

router = APIRouter(prefix="/tasks", tags=["tasks"])

_SUBMITS: dict[str, Any] = {
    "status_code": 202,
    "response_model": models.Task,
    "responses": problems(400, 404, 409, 413),
}
_STEERS: dict[str, Any] = {"response_model": models.Task, "responses": problems(404, 409)}
_SUBMIT_FIELDS = ("params", "key", "priority", "max_failed", "group", "budget", "sample", "economy")


@router.post("", **_SUBMITS)
def submit_task(shared: Shared, new: models.NewTask) -> Json:
    """Submit a task. It exists, with all its items, once this is answered."""
    if upload := upload_in(new.upload, new.items):
        return _submit(shared, new, uploading.items(shared.app.backend.db, upload, new.job), upload)
    return _submit(shared, new, None if new.items is None else items_in(new.items))


@router.post("/upload", **_SUBMITS)
def submit_file(request: Request, shared: Shared, new: Annotated[models.Upload, File()]) -> Json:
    """Submit a task whose items are in a file. A bad row is reported with its line, and nothing is submitted."""
    return _submit(shared, new, items_in_file(new, request))


@router.get("", response_model=models.TaskPage, responses=problems(404))
def list_tasks(
    shared: Shared,
    job: Annotated[str | None, Query(pattern="^[a-z][a-z0-9_]*$", max_length=NAME_LIMIT)] = None,
    state: TaskState | None = None,
    key: str | None = None,
    group: str | None = None,
    has_failures: Annotated[
        bool | None, Query(description="Whether it failed, or any of its items or its `on_finish` did.")
    ] = None,
    parent: Annotated[
        str | None, Query(max_length=30, description="List this task's subtasks. Without it, only roots are listed.")
    ] = None,
    cursor: Annotated[str | None, Query(pattern="^[0-9]{1,18}$")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Json:
    """List tasks, newest first."""
    db = shared.app.backend.db
    wanted = TaskFilter(
        job, state, key, group, has_failures, None if parent is None else int(shared.app.task(parent).id)
    )
    found = browsing.task_page(db, wanted, before=int(cursor) if cursor else None, limit=limit + 1)
    page = found[:limit]
    reasons = waiting.reasons(db, [int(status.id) for status in page if not status.done])
    tasks = [described(status, reasons.get(int(status.id))) for status in page]
    worked = browsing.working_seconds(db, [int(status.id) for status in page])
    for task in tasks:
        task["working_seconds"] = worked.get(int(task["id"]))
        del task["result"]
    return Json({"tasks": tasks, "next_cursor": page[-1].id if len(found) > limit else None})


@router.get("/{id}", response_model=models.Task, responses=problems(404))
def get_task(task: FoundTask) -> Json:
    """A task's state and counters, and what holds it back if anything does."""
    status = task.status()
    return Json(described(status, None if status.done else task.waiting()))


@router.post("/{id}/pause", **_STEERS)
def pause_task(task: FoundTask) -> Json:
    """Start no more of its items. Running ones finish."""
    task.pause()
    return get_task(task)


@router.post("/{id}/resume", response_model=models.Task, responses=problems(400, 404, 409, 413))
def resume_task(task: FoundTask, change: models.Resumption | None = None) -> Json:
    """Carry on after a pause, or give the task a new budget."""
    change = change or models.Resumption()
    task.resume(change.budget, economy=change.economy, reorder=change.reorder, on_workers=change.on_workers)
    return get_task(task)


@router.post("/{id}/cancel", **_STEERS)
def cancel_task(task: FoundTask) -> Json:
    """Cancel its waiting items. Running ones finish, and then it closes."""
    task.cancel()
    return get_task(task)


@router.post("/{id}/retry", response_model=models.Task, responses=problems(400, 404, 409, 413))
def retry_task(task: FoundTask, cancelled: bool = True, wanted: editing_models.Retry | None = None) -> Json:
    """Reopen a closed task for its failed items and, unless `cancelled` is false, its cancelled ones."""
    task.retry_failed(cancelled, refresh=wanted.refresh if wanted else ())
    return get_task(task)


def _submit(
    shared: Shared, new: models.NewTask | models.Upload, items: Iterable[Item] | None, upload: str | None = None
) -> Json:
    options = Options(remote=True, **{name: getattr(new, name) for name in _SUBMIT_FIELDS})
    return accepted(submitting.submit(shared.app.backend, new.job, items, options, upload=upload))


def upload_in(upload: UUID | None, items: list[models.NewItem] | None) -> str | None:
    if upload is not None and items is not None:
        raise InvalidInput("give either items or an upload, not both", "upload")
    return None if upload is None else str(upload)


def items_in(given: list[models.NewItem]) -> Iterator[Item]:
    return (Item(item.get("key"), item["data"]) for item in given)


def items_in_file(new: models.ItemFile, request: Request) -> Iterator[Item]:
    def check() -> None:
        if from_thread.run(request.is_disconnected):
            raise HTTPException(400, "the client left before its file was read")

    return files.read_items(
        new.file.file,
        name=new.file.filename,
        key_column=new.key_column,
        encoding=new.encoding,
        format=new.format,
        sheet=new.sheet,
        rows=new.rows,
        check=check,
    )


def accepted(task: Task) -> Json:
    return Json(described(task.status(), task.waiting()), 202, {"Location": f"/tasks/{task.id}"})


def described(status: TaskStatus, why: Waiting | None) -> dict[str, Any]:
    return status.as_dict() | {"waiting": why and why.as_dict()}
