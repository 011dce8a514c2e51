"""A claimed message, in the form that Dramatiq's Worker and middleware expect."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from dramatiq import Message, MessageProxy

from fanout_core.model.money import Amounts
from fanout_core.model.states import Outcome
from fanout_core.store.run.claims import ClaimedTask, Reply, Settlement


class Claim(MessageProxy):
    """Times are on the monotonic clock, and 0 until they come."""

    failed = False
    _exception = None

    entry = -1  # Its place in the shared state.
    quick = False  # It was prefetched, with no thread kept free for it.
    extra = False  # It runs beside the Worker's own threads.
    follows = False  # It runs in another claim's batch, and begins and ends with that one.
    followers: Sequence["Claim"] = ()
    size = 0  # Of its outcome, in characters, if that is large.
    start_by = 0.0  # After this it may have been revoked.
    timeout = 0.0  # Seconds, if the message has a time limit of its own.
    started_at = 0.0
    ended_at = 0.0
    cancelled = False  # Its task is being cancelled, or the claim no longer stands.
    over_budget = False  # Its task's budget has paused it.
    spent: Amounts | None = None  # By this run. It is replaced, and never changed.
    recorded: Amounts | None = None  # The latest of those that the database has.
    unsaved: frozenset[object] = frozenset()  # The unstored steps in which it has paid, and None for outside any.
    earlier_steps: Mapping[str, str | None] | None = {}  # What earlier runs stored, or None until that has been read.
    version = 0  # How often its item's data has been replaced,
    refreshed: Mapping[str, int] = {}  # and how often each of its steps has been refreshed.
    settlement: Settlement | None = None
    error: BaseException | None = None  # What a job's code raised, for middleware to see.
    unlogged: BaseException | None = None  # What an ordinary actor raised, until it is known whether a retry follows.

    def __init__(self, row: Sequence[Any], task: ClaimedTask | None) -> None:
        self.message_id: str = row[0]
        self.token: int = row[1]
        self.queue_name: str = row[2]
        self.actor_name: str = row[3]
        self.task_id: int | None = row[4]
        self.position: int | None = row[5]
        self.attempt: int = row[6]
        self.deferrals: int = row[7]
        self.waited: float = row[8]
        self.key: str | None = row[9]
        self.data: Any = row[10]
        self.large: bool | None = row[13]  # Its data did not come with it.
        if row[12]:
            self.version, self.refreshed = row[12]
        if task and self.position in task.with_steps:
            self.earlier_steps = None
        self.task = task
        self.steps_stored: set[str] = set()  # By this run.
        self.counts_in_cap = self.position is None or self.position >= 0
        if self.task_id is not None:
            # Set here because middleware reads them often, and the proxy's fallback to the message is slow.
            self.args = (self.task_id, self.position)
            self.kwargs: dict[str, Any] = {}
            self.options: dict[str, Any] = {}

    @cached_property
    def _message(self) -> Message[Any]:
        if self.task_id is None:
            return Message.decode(self.data.encode())
        return Message(self.queue_name, self.actor_name, self.args, self.kwargs, self.options, self.message_id)

    @property
    def group(self) -> str:
        return self.task.group if self.task else ""

    def must_stop(self, draining: bool) -> bool:
        """Whether this run ends before its next paid call. Only a cancel does that if a later run would pay twice."""
        return self.cancelled or ((self.over_budget or draining) and not self.unsaved)

    @property
    def batch(self) -> list["Claim"]:
        """Itself and its followers, in the order of their items."""
        return sorted([self, *self.followers], key=lambda claim: claim.position or 0)

    def clear_exception(self) -> None:
        self._exception = self.error = None

    def conclude(self, outcome: Outcome, payload: str | None = None, delay: float | None = None) -> None:
        """Say how the run ended. It is written when the message is acknowledged."""
        self.settlement = Settlement(self.message_id, self.token, self.task_id, self.position, outcome, payload, delay)

    def log_fields(self) -> dict[str, Any]:
        if self.task_id is None:
            return {"actor": self.actor_name, "message_id": self.message_id, "attempt": self.attempt}
        return {"actor": self.actor_name, "task_id": str(self.task_id), "item": self.key, "attempt": self.attempt}


def from_reply(reply: Reply) -> tuple[list[Claim], list[Claim]]:
    """All the new claims, and those of them that run: a batch's followers go with their leader."""
    claimed = [Claim(row, reply.tasks.get(row[4])) for row in reply.claims]
    if not any(row[11] for row in reply.claims):
        return claimed, claimed
    followers: defaultdict[int | None, list[Claim]] = defaultdict(list)
    for claim, row in zip(claimed, reply.claims, strict=True):
        claim.follows = row[11] is not None
        claim.followers = followers[claim.token]
        followers[row[11]].append(claim)
    return claimed, followers[None]


current_claim: ContextVar[Claim | None] = ContextVar("fanout_claim", default=None)
