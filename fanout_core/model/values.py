"""The values that pass between Fanout and its users."""

from collections.abc import Callable, Iterable
from dataclasses import InitVar, dataclass, field, fields
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from fanout_core.model import answers, money
from fanout_core.model.calls import Call
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import MissingParam
from fanout_core.model.states import ItemState, TaskState


@dataclass(frozen=True)
class Item:
    """One unit of work: a key that is unique in its task, and JSON data of up to 4 MiB.

    An item submitted without a key gets its position, from "0". A handler always sees a key.
    """

    # Any spares handlers a check for the None that only a submitter may pass.
    key: str | Any = None
    data: Any = None


class Params(dict[str, Any]):
    """A task's params. `remote` is true if the task came through the HTTP API."""

    remote: bool = False

    def __missing__(self, name: str) -> Any:
        raise MissingParam(name)


@dataclass(frozen=True)
class ItemRecord:
    """An item with its outcome so far. `error` is the latest one, also while a retry is pending.

    `previous_result` is the result that a redo took back, until the item succeeds again.
    `result` is always the handler's, and `correction` has a person's values for some of its columns.
    """

    key: str
    data: Any
    state: ItemState
    result: Any
    error: str | None
    attempts: int
    position: int
    task_id: str | None = None
    spent: money.Amounts = field(default_factory=dict)
    on_item_error: str | None = None
    previous_result: Any = None
    correction: dict[str, Any] = field(default_factory=dict)

    @property
    def corrected_result(self) -> Any:
        """The result with a person's values in their places."""
        return answers.corrected(self.result, self.correction)

    def as_dict(self) -> dict[str, Any]:
        """The record as JSON values. It has the last four fields only if the item does."""
        extras = {
            "spent": money.as_text(self.spent) or None,
            "on_item_error": self.on_item_error,
            "previous_result": self.previous_result,
            "correction": self.correction or None,
        }
        return {
            "key": self.key,
            "data": self.data,
            "state": str(self.state),
            "result": self.result,
            "error": self.error,
            "attempts": self.attempts,
        } | {name: value for name, value in extras.items() if value is not None}


AMOUNT_FIELDS = ("spent", "projected", "budget", "projected_with_economy")


Role = Literal["item", "listing", "on_finish", "on_pause"]


@dataclass(frozen=True)
class FailedRun:
    """A run that raised, timed out or died. `worker` is a host and a process id, as in "pod-7:1".

    There is no `traceback` if the process died or had to be killed.
    """

    at: datetime
    of: Role
    worker: str | None
    attempt: int
    error: str
    traceback: str | None

    def as_dict(self) -> dict[str, Any]:
        """The run as JSON values, with its time in ISO 8601."""
        return vars(self) | {"at": self.at.isoformat()}


@dataclass(frozen=True, kw_only=True)
class ItemDetails(ItemRecord):
    """A record with its last 20 failed runs, oldest first, and its stored steps. A success removes an item's steps."""

    history: list[FailedRun]
    steps: dict[str, Any]
    subtasks: list[str] = field(default_factory=list)
    sleeps_until: datetime | None = None
    read_calls: InitVar[Callable[[], Iterable[Call]]] = tuple

    def __post_init__(self, read_calls: Callable[[], Iterable[Call]]) -> None:
        vars(self)["_read_calls"] = read_calls

    @cached_property
    def calls(self) -> list[Call]:
        """Its calls through providers, and then its subtasks'. They may be large, so they are read at first use."""
        return list(vars(self)["_read_calls"]())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"calls": self.calls, "_read_calls": None}

    def as_dict(self) -> dict[str, Any]:
        """The record as `fanout item --json` prints it."""
        runs = [run.as_dict() for run in self.history]
        waits = {"subtasks": self.subtasks, "sleeps_until": self.sleeps_until and self.sleeps_until.isoformat()}
        return super().as_dict() | {"position": self.position, "history": runs, "steps": self.steps} | waits


@dataclass(frozen=True)
class TaskStatus:
    """A snapshot of a task. `total` is None until its items are listed, and `error` also says why it is paused."""

    id: str
    job: str
    queue: str
    key: str | None
    priority: int
    params: dict[str, Any]
    state: TaskState
    total: int | None
    succeeded: int
    failed: int
    cancelled: int
    error: str | None
    result: Any
    finish_error: str | None
    finishing: bool
    created_at: datetime
    started_at: datetime | None
    closed_at: datetime | None
    group: str | None = None
    spent: money.Amounts = field(default_factory=dict)
    projected: money.Amounts = field(default_factory=dict)
    budget: money.Amounts = field(default_factory=dict)
    sample: int | None = None
    paused_by: Literal["budget", "sample"] | None = None
    parent: str | None = None
    parent_item: str | None = None
    has_subtasks: bool = False
    rerun_of: str | None = None
    economy: bool | float = False
    projected_with_economy: money.Amounts = field(default_factory=dict)  # Only after a sample at full price.

    @property
    def settled(self) -> int:
        """How many items have an outcome."""
        return self.succeeded + self.failed + self.cancelled

    @property
    def done(self) -> bool:
        """Whether the task has closed and its `on_finish` has ended."""
        return self.closed_at is not None and not self.finishing

    def as_dict(self) -> dict[str, Any]:
        """The snapshot as JSON values, with times in ISO 8601 and amounts as strings."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        times = {name: value.isoformat() for name, value in values.items() if isinstance(value, datetime)}
        amounts = {name: money.as_text(values[name]) for name in AMOUNT_FIELDS}
        return values | times | amounts | {"state": str(self.state)}


EventKind = Literal["progress", "state", "log", "reset", "done"]


@dataclass(frozen=True)
class Event:
    """Something that happened to a task. Pass its `id` as `after` to carry on from it.

    The `data` of `progress` and `state` has the task's state, total, counters and error, and once it has spent
    anything, `spent` and `projected`. That of `log` has `level`,
    `type`, `message`, `actor`, `key`, `attempt` and `fields`. `reset` says that events were `missed`, as they are no
    longer kept, and `done` has the last status.
    """

    kind: EventKind
    id: int
    at: datetime
    data: dict[str, Any]

    @cached_property
    def json(self) -> str:
        """Its data and its time, as one line of JSON."""
        return dumps(self.data | {"at": self.at.isoformat()})


WaitingReason = Literal[
    "paused",
    "script",
    "no_worker",
    "unknown_job",
    "listing",
    "limit",
    "at_cap",
    "backoff",
    "queued",
    "cancelling",
    "finishing",
    "stalled",
    "sleeping",
    "subtasks",
    "budget",
    "on_item",
    "economy",
]


HoldReason = Literal["outage", "throttled"]


@dataclass(frozen=True)
class OpenBatch:
    """One of a provider's batches, which holds some of a task's calls. `id` is the provider's, once it is known."""

    provider: str
    id: str | None
    calls: int
    since: datetime


@dataclass(frozen=True)
class Waiting:
    """What holds a task back. `idle_seconds` is the time since it last made progress.

    If the reason is a limit, the other fields give its name, why it is held, the seconds until its next probe, and the
    pace that 429s have lowered it to, in units a second. Each is None where it does not apply.
    """

    reason: WaitingReason
    message: str
    idle_seconds: float
    limit: str | None = None
    held: HoldReason | None = None
    next_probe_in: float | None = None
    found_rate: float | None = None
    subtask: str | None = None  # One that it waits for.
    sleeps_until: datetime | None = None  # When its next item wakes, if the reason is "sleeping".
    batches: list[OpenBatch] = field(default_factory=list)  # Those that are out under economy, whatever the reason.

    def as_dict(self) -> dict[str, Any]:
        """The reason as JSON values, with its time in ISO 8601."""
        batches = [vars(batch) | {"since": batch.since.isoformat()} for batch in self.batches]
        return vars(self) | {"sleeps_until": self.sleeps_until and self.sleeps_until.isoformat(), "batches": batches}
