"""What a form needs to know before it is sent."""

from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Request
from pydantic import BaseModel, Field

from fanout_core.model.encoding import MAX_ITEMS
from fanout_core.model.errors import no_such_task
from fanout_core.server import models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.server.task_routes import items_in_file
from fanout_core.store.task import browsing, editing, uploads

router = APIRouter(tags=["tasks"])

_ROWS_SHOWN = 5
_ROWS_READ = 1000


class Preview(BaseModel):
    rows: list[Any] = Field(description=f"The data of the first {_ROWS_SHOWN} items.")
    count: int = Field(description="How many items were read: `limit` at most.")
    more: bool = Field(description="Whether the file goes on after those.")


class SubmittedOptions(BaseModel):
    priority: int
    max_failed: int | str | None
    group: str | None
    budget: models.Amounts | None
    sample: int | None = Field(description="Also once the sample has ended.")
    economy: bool | float
    of_uploads: bool = Field(description="Its items were uploaded files, and its job did not list them.")


@router.post("/tasks/preview", response_model=Preview, responses=problems(400, 413))
def preview_file(
    request: Request,
    new: Annotated[models.ItemFile, File()],
    limit: Annotated[int, Query(ge=_ROWS_SHOWN, le=MAX_ITEMS)] = _ROWS_READ,
) -> Json:
    """Read the start of a file of items, as a submission would. Nothing is stored."""
    items = items_in_file(new, request)
    rows = [item.data for item in islice(items, _ROWS_SHOWN)]
    count = len(rows) + sum(1 for _ in islice(items, limit - _ROWS_SHOWN))
    return Json({"rows": rows, "count": count, "more": next(items, None) is not None})


@router.get("/tasks/{id}/options", responses=problems(404))
def get_options(shared: Shared, task: FoundTask) -> SubmittedOptions:
    """The options that a rerun of the task starts from."""
    first = editing.submitted(shared.app.backend.db, int(task.id))
    if first is None:
        raise no_such_task(task.id)
    uploaded = not first.lists and bool(uploads.of_task(shared.app.backend.db, int(task.id)))
    return SubmittedOptions(**first._asdict(), of_uploads=uploaded)


@router.get("/cache/steps", tags=["cluster"])
def list_cached_steps(shared: Shared, job: Annotated[models.Name, Query()]) -> list[str]:
    """Up to 20 names of steps that the job has in the cache, and that a redo may `refresh`."""
    return browsing.cached_steps(shared.app.backend.db, job)
