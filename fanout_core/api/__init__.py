"""The Python interface."""

from fanout_core.api.app import Fanout
from fanout_core.api.context import Context
from fanout_core.api.job import Job
from fanout_core.api.task import Task

__all__ = ["Context", "Fanout", "Job", "Task"]
