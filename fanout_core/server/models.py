"""The shapes of requests and answers, as the OpenAPI document shows them."""

from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired
from uuid import UUID

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, Json, PlainValidator, with_config
from typing_extensions import TypedDict

from fanout_core.model.encoding import KEY_LIMIT
from fanout_core.model.parsing import GROUP_LIMIT, MAX_INTEGER, NAME_LIMIT
from fanout_core.model.states import ItemState, TaskState
from fanout_core.model.values import Waiting

Name = Annotated[str, Field(pattern="^[a-z][a-z0-9_]*$", max_length=NAME_LIMIT)]
Count = Annotated[int, Field(ge=0, le=MAX_INTEGER)]
Priority = Annotated[int, Field(ge=-MAX_INTEGER, le=MAX_INTEGER, description="A higher one goes first.")]
TaskKey = Annotated[
    str | None,
    Field(min_length=1, max_length=KEY_LIMIT, description="The same job, group and key give the first task again."),
]
Group = Annotated[
    str | None, Field(min_length=1, max_length=GROUP_LIMIT, description="A customer or a team. Groups take turns.")
]
# Submitting checks it. As a union, its errors would name a branch and not the field.
MaxFailed = Annotated[
    Any,
    PlainValidator(lambda value: value, json_schema_input_type=Count | str | None),
    Field(description="A count, or a share such as `5%`. Past it the task fails and the rest is cancelled."),
]
Amounts = Annotated[dict[str, str], Field(description="Names with exact decimals.", examples=[{"usd": "41.80"}])]
# Submitting checks this too.
Budget = Annotated[
    Any,
    PlainValidator(lambda value: value, json_schema_input_type=dict[str, Annotated[float, Field(ge=0)] | str] | None),
    Field(description="The most to spend under each name, as a number or a string.", examples=[{"usd": 50}]),
]
Sample = Annotated[
    int | None, Field(ge=1, le=MAX_INTEGER, description="Run this many items, spread over the task, and then pause.")
]
# And this.
Economy = Annotated[
    Any,
    PlainValidator(lambda value: value, json_schema_input_type=bool | Annotated[float, Field(gt=0)]),
    Field(description="Wait for providers' batches, at half price. A number is the most seconds to wait."),
]
UploadId = Annotated[UUID | None, Field(strict=False, description="A complete upload, whose files are the items.")]
WorkingSeconds = Annotated[
    float | None, Field(description="The time since it started, less the time for which it was paused or closed.")
]
Cursor = Annotated[str | None, Field(description="Pass it as `cursor` for the next page. Only null means the end.")]

_MOST_ITEMS = 200_000  # Checking them makes a copy of each. A file can hold more.
EXACT = ConfigDict(extra="forbid", strict=True)


class Problem(BaseModel):
    detail: str
    field: str | None = Field(description="The field at fault, such as `items[3].key`.")
    faults: dict[str, str] = Field({}, description="If params do not fit the job: each fault, by its dotted path.")


@with_config(EXACT)
class NewItem(TypedDict):
    """Without a key, an item gets its position."""

    data: Any
    key: NotRequired[str | None]


NewItems = Annotated[list[NewItem], Field(fail_fast=True, max_length=_MOST_ITEMS)]


class NewTask(BaseModel):
    model_config = EXACT

    job: Name
    items: NewItems | None = Field(None, description="Leave it out to have the job list its own.")
    upload: UploadId = None
    params: dict[str, Any] | None = None
    key: TaskKey = None
    priority: Priority = 0
    max_failed: MaxFailed = None
    group: Group = None
    budget: Budget = None
    sample: Sample = None
    economy: Economy = False


class ItemFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: UploadFile = Field(description="CSV, TSV, JSON, JSON Lines, xlsx, references or plain lines.")
    key_column: str | None = Field(None, description="The column that holds each item's key.")
    encoding: str | None = Field(None, description="The file's encoding. The default is to detect it.")
    format: Literal["csv", "tsv", "cells", "json", "jsonl", "xlsx", "references", "lines"] | None = Field(
        None, description="Needed only if the file's ending does not say."
    )
    sheet: str | None = Field(None, description="The sheet of a workbook.")
    rows: str | None = Field(None, description="A table's lines to read, header first, such as `3,5-`.")


class Upload(ItemFile):
    job: Name
    params: Json[Any] | None = Field(None, description="A JSON object.")
    key: TaskKey = None
    priority: Priority = 0
    max_failed: str | None = Field(None, description="A count, or a share such as `5%`.")
    group: Group = None
    budget: Json[Any] | None = Field(None, description="A JSON object of names and amounts.")
    sample: Sample = None
    economy: Json[Any] = Field(False, description="`true`, or the most seconds to wait for providers' batches.")


class Resumption(BaseModel):
    """A `budget` replaces the task's own, and includes what it has spent. An empty one removes it.

    With `reorder`, the calls of batches that are still out of reach are asked again, and may be paid for twice.
    With `on_workers`, the workers take a task that a script made.
    """

    model_config = EXACT

    budget: Budget = None
    economy: Economy = None
    reorder: bool = False
    on_workers: bool = False


class Progress(BaseModel):
    state: TaskState
    total: int | None = Field(description="Null until the items are listed.")
    succeeded: int
    failed: int
    cancelled: int
    error: str | None = Field(description="Why the task failed or is paused.")


class TaskFields(Progress):
    id: str
    job: str
    queue: str
    key: str | None
    group: str | None
    priority: int
    params: dict[str, Any]
    finishing: bool = Field(description="It has closed, and its `on_finish` has not ended yet.")
    finish_error: str | None
    created_at: datetime
    started_at: datetime | None
    closed_at: datetime | None
    spent: Amounts
    projected: Amounts
    budget: Amounts
    sample: int | None = Field(description="Null once the sample has ended.")
    economy: bool | float
    projected_with_economy: Amounts = Field(description="Empty, except after a sample at full price.")
    paused_by: Literal["budget", "sample"] | None
    parent: str | None = Field(description="For a subtask, the task of the item that made it.")
    parent_item: str | None = Field(description="The key of that item.")
    has_subtasks: bool = Field(description="Whether an item has made one. `GET /tasks?parent=` lists them.")
    rerun_of: str | None = Field(description="The task that this one is a rerun of.")
    waiting: Waiting | None


class TaskSummary(TaskFields):
    working_seconds: WorkingSeconds


class Task(TaskFields):
    result: Any = Field(description="What `on_finish` returned.")


class TaskPage(BaseModel):
    tasks: list[TaskSummary]
    next_cursor: Cursor


class Item(BaseModel):
    key: str
    data: Any
    state: ItemState
    result: Any
    error: str | None = Field(description="The latest one, also while a retry is pending.")
    attempts: int
    position: int
    spent: Amounts = {}
    on_item_error: str | None = Field(None, description="Present while `on_item` has failed to take its outcome.")
    previous_result: Any = Field(None, description="The result that a redo took back, until the item succeeds again.")
    correction: dict[str, Any] = Field({}, description="A person's values, by column. `result` stays the handler's.")


class ItemPage(BaseModel):
    items: list[Item]
    next_cursor: Cursor


class FailureGroup(BaseModel):
    error: str = Field(description="Its first 300 characters. `{key}` is the item's key, and `{n}` a number.")
    count: int
    example_key: str


class Failures(BaseModel):
    groups: list[FailureGroup] = Field(description="The 50 commonest.")
    counted: int = Field(description="How many failures were grouped: the first 10,000 at most.")
    failed: int


class Point(Progress):
    at: datetime
    spent: Amounts = {}
    projected: Amounts = {}


class History(BaseModel):
    points: list[Point]
    working_seconds: WorkingSeconds
    last_due_in: float | None = Field(description="Seconds until the last item that sleeps or awaits a retry is due.")


class Job(BaseModel):
    name: str
    queue: str
    has_items: bool = Field(description="It can list its own items from its params.")
    has_finish: bool
    has_on_item: bool
    files: list[str] | None = Field(description="The endings of the files that it takes as uploads, if any.")
    params_schema: dict[str, Any] | None = Field(description="The JSON Schema of its params, if they are typed.")
    unavailable: dict[str, str] = Field(description="The params that none of its workers can serve, each with why.")
    economy: list[str] = Field(description="The providers at which its calls can wait for batches, at half price.")
    description: str | None = Field(description="Its handler's docstring, if the server has its code.")


class Cleared(BaseModel):
    cleared: int = Field(description="How many cached values were deleted.")


class QueueChange(BaseModel):
    model_config = EXACT

    concurrency: Count | None = Field(description="0 holds the queue's items, and null removes the cap.")


class LimitChange(BaseModel):
    """A field that is left out stays as it is, and null removes that bound."""

    model_config = EXACT

    concurrency: Count | None = None
    rate: str | None = Field(None, max_length=100, examples=["600/minute"])


class SignIn(BaseModel):
    model_config = EXACT

    token: str


class Session(BaseModel):
    token_required: bool
    signed_in: bool
    read_only: bool = Field(description="Whether it signed in with the token that may change nothing.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"
