"""Run one operation over N independent items, across many pods, on Postgres alone."""

from importlib import import_module
from typing import TYPE_CHECKING

from fanout_core.model.calls import Call
from fanout_core.model.errors import (
    Conflict,
    DatabaseUnavailable,
    FanoutError,
    InvalidInput,
    ItemsIgnored,
    ListingFailed,
    NotFound,
    PauseTask,
    PermanentError,
    RetryLater,
    SchemaError,
    UnknownJob,
)
from fanout_core.model.states import ItemState, TaskState
from fanout_core.model.values import (
    Event,
    FailedRun,
    Item,
    ItemDetails,
    ItemRecord,
    OpenBatch,
    Params,
    TaskStatus,
    Waiting,
)

if TYPE_CHECKING:
    from fanout_core.api import (
        Agreement,
        AsyncFanout,
        AsyncJob,
        AsyncTask,
        Comparison,
        Context,
        Difference,
        Fanout,
        Job,
        Provider,
        Task,
    )
else:

    def __getattr__(name: str) -> object:
        # These bring in Dramatiq and SQLAlchemy, which the embedded database's own process has no use for.
        if name in __all__:
            return getattr(import_module("fanout_core.api"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Agreement",
    "AsyncFanout",
    "AsyncJob",
    "AsyncTask",
    "Call",
    "Comparison",
    "Conflict",
    "Context",
    "DatabaseUnavailable",
    "Difference",
    "Event",
    "FailedRun",
    "Fanout",
    "FanoutError",
    "InvalidInput",
    "Item",
    "ItemDetails",
    "ItemRecord",
    "ItemState",
    "ItemsIgnored",
    "Job",
    "ListingFailed",
    "NotFound",
    "OpenBatch",
    "Params",
    "PauseTask",
    "PermanentError",
    "Provider",
    "RetryLater",
    "SchemaError",
    "Task",
    "TaskState",
    "TaskStatus",
    "UnknownJob",
    "Waiting",
]
