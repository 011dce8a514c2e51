"""The Python interface."""

from fanout_core.api.aio import AsyncFanout, AsyncJob, AsyncTask
from fanout_core.api.app import Fanout
from fanout_core.api.context import Context
from fanout_core.api.job import Job
from fanout_core.api.task import Task
from fanout_core.providers.provider import Provider
from fanout_core.tables.comparison import Agreement, Comparison, Difference

__all__ = [
    "Agreement",
    "AsyncFanout",
    "AsyncJob",
    "AsyncTask",
    "Comparison",
    "Context",
    "Difference",
    "Fanout",
    "Job",
    "Provider",
    "Task",
]
