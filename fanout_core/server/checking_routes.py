"""Comparing a task's answers, and correcting them."""

from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Request
from pydantic import BaseModel, Field

from fanout_core.model.encoding import dumps
from fanout_core.model.parsing import MAX_INTEGER
from fanout_core.server import editing_models, models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.server.task_routes import items_in_file
from fanout_core.tables import comparison

_KEYS_SHOWN = 1000
_PAGE_CHARACTERS = 4 * 1024 * 1024

router = APIRouter(prefix="/tasks/{id}", tags=["tasks"], responses=problems(404))

Columns = Annotated[list[str] | None, Query(alias="column", description="Compare only this column. Repeatable.")]
Offset = Annotated[int, Query(ge=0, le=MAX_INTEGER, description="How many differences to skip.")]
Limit = Annotated[int, Query(ge=0, le=100_000, description="The most differences. They also end past 4 MiB.")]


class Correction(BaseModel):
    model_config = models.EXACT

    key: str
    values: dict[str, Any] = Field(description="By column. The item's other corrections stay.")


class Uncorrection(BaseModel):
    model_config = models.EXACT

    key: str
    columns: list[str] | None = Field(None, fail_fast=True, description="Leave it out to take back all.")


class Comparison(BaseModel):
    columns: dict[str, comparison.Agreement]
    differences: list[comparison.Difference] = Field(description="Those of items that both sides answered come first.")
    difference_count: int
    missing: list[str] = Field(description=f"The first {_KEYS_SHOWN:,} keys that only the other side has.")
    missing_count: int
    extra: list[str] = Field(description=f"The first {_KEYS_SHOWN:,} keys that only this task has.")
    extra_count: int
    ignored: list[str] = Field(description="The other side's columns that no result has.")


@router.get("/compare", response_model=Comparison)
def compare_with_task(
    shared: Shared,
    task: FoundTask,
    other: Annotated[str, Query(max_length=30, description="The other task's id.")],
    columns: Columns = None,
    offset: Offset = 0,
    limit: Limit = 1000,
) -> Json:
    """Set its answers beside another task's. Each request reads both tasks."""
    return _page(task.compare(shared.app.task(other), columns=columns), offset, limit)


@router.post("/compare", response_model=Comparison, responses=problems(400, 413))
def compare_with_file(
    request: Request,
    task: FoundTask,
    known: Annotated[models.ItemFile, File()],
    columns: Columns = None,
    offset: Offset = 0,
    limit: Limit = 1000,
) -> Json:
    """Set its answers beside a file of known ones. Nothing is stored, so a token that may only read will do."""
    return _page(
        task.compare(items_in_file(known, request), key_column=known.key_column, columns=columns), offset, limit
    )


@router.post("/correct", response_model=editing_models.ItemDetails, responses=problems(400, 409, 413))
def correct_item(task: FoundTask, new: Correction) -> Json:
    """Store a person's values for some columns of one item, beside the handler's result."""
    task.correct(new.key, new.values)
    return Json(task.item(new.key).as_dict())


@router.post("/uncorrect", response_model=editing_models.ItemDetails, responses=problems(400, 409, 413))
def uncorrect_item(task: FoundTask, wanted: Uncorrection) -> Json:
    """Take back an item's corrections, or those of some columns."""
    task.uncorrect(wanted.key, wanted.columns)
    return Json(task.item(wanted.key).as_dict())


def _page(found: comparison.Comparison, offset: int, limit: int) -> Json:
    differences, size = [], 0
    for place in range(len(found.differences))[offset : offset + limit]:
        differences.append(vars(found.differences[place]))
        if (size := size + len(dumps(differences[-1]))) > _PAGE_CHARACTERS:
            break
    return Json(
        {
            "columns": {name: vars(score) for name, score in found.columns.items()},
            "differences": differences,
            "difference_count": len(found.differences),
            "missing": found.missing[:_KEYS_SHOWN],
            "missing_count": len(found.missing),
            "extra": found.extra[:_KEYS_SHOWN],
            "extra_count": len(found.extra),
            "ignored": found.ignored,
        }
    )
