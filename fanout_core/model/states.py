"""The states of tasks and items, and the outcomes of a run."""

from enum import StrEnum
from typing import Literal, TypeVar

from fanout_core.model.errors import InvalidInput

# What `add` does about a key that the task has with other data.
Changed = Literal["refuse", "replace", "keep"]


class TaskState(StrEnum):
    """`completed` means that every item has an outcome; some may have failed."""

    PENDING = "pending"
    PROCESSING = "processing"
    PAUSED = "paused"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class ItemState(StrEnum):
    """An item that waits for a retry is `pending` again."""

    PENDING = "pending"
    PROCESSING = "processing"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Outcome(StrEnum):
    """How one run of a message ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    RETRY = "retry"  # It spends a retry.
    PROBED = "probed"  # The same for a probe of an outage, whose item then goes to the back of its task.
    PROGRESSED = "progressed"  # A retry that spends none, since the run got further than any before it.
    DEFERRED = "deferred"  # RetryLater or a 429
    PARKED = "parked"  # It sleeps, or waits for a subtask.
    SPLIT = "split"  # Its batch failed as a whole, and runs again in halves.
    PAUSED = "paused"  # PauseTask
    RELEASED = "released"  # Handed back.
    DIED = "died"  # Its process died.
    DROPPED = "dropped"  # Its item already has an outcome.


_State = TypeVar("_State", TaskState, ItemState)


def parse_state(kind: type[_State], word: str) -> _State:
    """Return the state that a user named, or raise InvalidInput with the choices."""
    try:
        return kind(word)
    except ValueError:
        raise InvalidInput(f"unknown state {word!r}; choose from {', '.join(kind)}", "state") from None
