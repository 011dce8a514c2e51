"""Comparing a task's answers, and correcting them."""

from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Request
from pydantic import BaseModel, Field

from fanout_core.api.results import checking
from fanout_core.model.encoding import MAX_ITEMS, dumps
from fanout_core.model.parsing import MAX_INTEGER
from fanout_core.server import editing_models, models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.server.task_routes import items_in_file
from fanout_core.store.task import corrections
from fanout_core.tables import comparison

_KEYS_SHOWN = 1000
_PAGE_CHARACTERS = 4 * 1024 * 1024

router = APIRouter(prefix="/tasks/{id}", tags=["tasks"], responses=problems(404))

Columns = Annotated[list[str] | None, Query(alias="column", description="Compare only this column. Repeatable.")]
OnlyFields = Annotated[bool, Query(description="Of a result that has `fields`, compare only their columns.")]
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


class Changes(BaseModel):
    differences: list[comparison.Difference] = Field(description="`expected` is the first task's value.")


class ToCheck(BaseModel):
    answers: int
    items: int = Field(description="How many items they are in.")


@router.get("/compare", response_model=Comparison)
def compare_with_task(
    shared: Shared,
    task: FoundTask,
    other: Annotated[str, Query(max_length=30, description="The other task's id.")],
    columns: Columns = None,
    only_fields: OnlyFields = False,
    offset: Offset = 0,
    limit: Limit = 1000,
) -> Json:
    """Set its answers beside another task's. Each request reads both tasks."""
    backend = shared.app.backend
    theirs = checking.answers_of(backend, int(shared.app.task(other).id), only_fields)
    return _page(checking.compare(backend, int(task.id), theirs, columns, only_fields), offset, limit)


@router.post("/compare", response_model=Comparison, responses=problems(400, 413))
def compare_with_file(
    request: Request,
    shared: Shared,
    task: FoundTask,
    known: Annotated[models.ItemFile, File()],
    columns: Columns = None,
    only_fields: OnlyFields = False,
    offset: Offset = 0,
    limit: Limit = 1000,
) -> Json:
    """Set its answers beside a file of known ones. Nothing is stored, so a token that may only read will do."""
    rows = items_in_file(known, request)
    found = checking.compare_with_known(shared.app.backend, int(task.id), rows, known.key_column, columns, only_fields)
    return _page(found, offset, limit)


@router.get("/changes", response_model=Changes)
def list_changes(
    shared: Shared,
    task: FoundTask,
    position: Annotated[list[Annotated[int, Field(ge=0, le=MAX_ITEMS)]], Query(max_length=50)],
) -> Json:
    """How a few items of a rerun differ from those of its first task."""
    first = task.status().rerun_of
    found = checking.changes(shared.app.backend, int(task.id), int(first), position) if first else []
    return Json({"differences": [vars(each) for each in found if each.reason == "differs"]})


@router.get("/to-check")
def count_to_check(shared: Shared, task: FoundTask) -> ToCheck:
    """How many of its `fields` have a warning and no correction."""
    answers, items = corrections.to_check(shared.app.backend.db, int(task.id))
    return ToCheck(answers=answers, items=items)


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
