"""What an app declares: its queues, limits and jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from fanout_core.model.parsing import Rate

DEFAULT_CAP = 10
DEFAULT_PATIENCE = 3600.0
MAX_PER_PROCESS = 50_000
MAX_BATCH = 2048


@dataclass(frozen=True)
class QueueConfiguration:
    """How many of a queue's items may run at once. None means no bound, or for `per_process` the shared threads."""

    concurrency: int | None = DEFAULT_CAP
    per_process: int | None = None
    per_group: int | None = None


@dataclass(frozen=True)
class LimitConfiguration:
    """None means no bound."""

    concurrency: int | None
    rate: Rate | None = None
    per_group: bool = False
    patience: float = DEFAULT_PATIENCE
    pause_on: frozenset[int] = frozenset()
    burst: float = 0


@dataclass(frozen=True)
class JobInfo:
    """What a program needs to know to submit a job whose code it lacks."""

    name: str
    queue: str
    has_items: bool
    has_finish: bool
    params_schema: str | None = None  # JSON text.
    has_on_item: bool = False
    files: Sequence[str] | None = None
    batch: int | None = None
    has_on_pause: bool = False
    economy: Sequence[str] = ()  # The providers at which its calls can wait for batches.


@dataclass
class Catalog:
    """Limits are in the order of declaration, which is the order in which they may nest."""

    queues: dict[str, QueueConfiguration] = field(default_factory=dict)
    limits: dict[str, LimitConfiguration] = field(default_factory=dict)
    jobs: dict[str, JobInfo] = field(default_factory=dict)
    params_models: dict[str, type[BaseModel] | None] = field(default_factory=dict)  # By job.
    workbooks: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    unavailable: dict[str, Callable[[], Mapping[str, str]]] = field(default_factory=dict)
    economy: set[str] = field(default_factory=set)  # The providers that Fanout can order batches from.
    stand_in: Callable[[Any], Any] | None = None  # In a test, what answers its providers' requests.

    def described_jobs(self) -> dict[str, JobInfo]:
        """With their providers, which may have been declared after them."""
        return {
            name: replace(job, economy=[] if job.batch else sorted(self.economy)) for name, job in self.jobs.items()
        }

    def cap(self, queue: str) -> QueueConfiguration:
        """The queue's declared cap, or the default one."""
        return self.queues.get(queue, QueueConfiguration())
