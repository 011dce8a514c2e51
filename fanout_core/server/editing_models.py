"""The shapes of the requests and answers that edit a task, or look into its failed runs."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field

from fanout_core.model.states import Changed
from fanout_core.model.values import Role
from fanout_core.server import models

Refresh = Annotated[
    list[str], Field(fail_fast=True, description="Providers to ask afresh, and steps to compute afresh.")
]
IfChanged = Annotated[Changed, Field(description="What to do if the task has a key with other data.")]


class Addition(BaseModel):
    model_config = models.EXACT

    items: models.NewItems | None = Field(None, description="Leave it out to have the job list again.")
    upload: models.UploadId = None
    changed: IfChanged = "refuse"
    by_name: bool = Field(False, description="Take an upload's `a.pdf` for the task's one key that ends in `/a.pdf`.")


class FileAddition(models.ItemFile):
    changed: IfChanged = "refuse"


class SomeItems(BaseModel):
    count: int
    keys: list[str] = Field(description="Up to 20 of them.")


class AdditionPreview(BaseModel):
    new: SomeItems
    same: SomeItems
    changed: SomeItems
    namesakes: dict[str, str] = Field(description="The key that `by_name` gives each such file.")


class Redo(BaseModel):
    model_config = models.EXACT

    keys: Annotated[list[str], Field(fail_fast=True)]
    refresh: Refresh = []


class Retry(BaseModel):
    model_config = models.EXACT

    refresh: Refresh = []


class Rerun(BaseModel):
    """A field that is left out is as in the first task, except `key`. Null removes a bound."""

    model_config = models.EXACT

    params: dict[str, Any] | None = None
    key: models.TaskKey = None
    priority: models.Priority = 0
    max_failed: models.MaxFailed = None
    group: models.Group = None
    budget: models.Budget = None
    sample: models.Sample = None
    economy: models.Economy = False
    refresh: Refresh = []


class EditedTask(models.Task):
    changed: int | None = Field(description="How many items were new, or will run again. Null if the job is to list.")


class FailedRun(BaseModel):
    at: datetime
    of: Role
    worker: str | None = Field(description="Its host and process id.")
    attempt: int
    error: str
    traceback: str | None


class FailedRuns(BaseModel):
    runs: list[FailedRun] = Field(description="Oldest first.")


class ItemDetails(models.Item):
    history: list[FailedRun] = Field(description="Its last 20 failed runs, oldest first.")
    steps: dict[str, Any] = Field(description="Its stored steps, which a success removes.")
    subtasks: list[str] = Field(description="The ids of the tasks that it has made, oldest first.")
    sleeps_until: datetime | None = Field(description="When it wakes, if it is asleep.")
