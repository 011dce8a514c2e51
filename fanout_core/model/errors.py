"""What handlers raise to steer an item, and what Fanout raises at its callers."""

import math

from fanout_core.model.masking import mask


class PermanentError(Exception):
    """Raise in a handler to fail the item now, with no retry."""


class RetryLater(Exception):
    """Raise in a handler to run the item again in `seconds`. It spends no retry, up to 100 times for an item."""

    def __init__(self, seconds: float) -> None:
        if not (math.isfinite(seconds) and seconds >= 0):
            raise ValueError(f"RetryLater needs a number of seconds, 0 or more, not {seconds!r}")
        super().__init__(seconds)
        self.seconds = seconds

    def __str__(self) -> str:
        return f"asked to run again in {self.seconds:g} s"


class PauseTask(Exception):
    """Raise in a handler to put the item back and pause its task: for a revoked key or a spent quota."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Held(Exception):
    """An outage holds this limit, and the block was told not to wait for that."""


class Interrupted(BaseException):
    """Unwinds a handler whose run is called off. Like KeyboardInterrupt, it passes `except Exception`."""


class Parked(BaseException):
    """Unwinds a handler that sleeps or waits for a subtask. It runs again from the top."""


class OutsideRun(BaseException):
    """Unwinds a thread that calls a provider for no known item. An SDK would retry an Exception."""


class TimedOut(BaseException):
    """Unwinds a handler that has passed its timeout."""


class FanoutError(Exception):
    """The base of the errors that Fanout raises. Its text is one line that names the cause, and shows no credential."""

    def __str__(self) -> str:
        return mask(super().__str__())


class InvalidInput(FanoutError, ValueError):
    """A name, value or file that Fanout cannot take. `field` names the argument at fault, where one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidParams(InvalidInput, PermanentError):
    """Params that do not fit their job's model. `faults` says what is wrong with each, by its dotted path."""

    def __init__(self, message: str, faults: dict[str, str] | None = None) -> None:
        super().__init__(message, "params")
        self.faults = faults or {}


class NotFound(FanoutError, LookupError):
    """No task, item, queue or limit has that id, key or name."""


def no_such_task(task_id: str) -> NotFound:
    return NotFound(f"no task has the id {task_id!r:.80}")


class UnknownJob(NotFound):
    """Neither this app nor any worker has declared the job."""


class Conflict(FanoutError):
    """The request contradicts what is stored: a key with other work, or an action that the state rules out."""


class ListingFailed(FanoutError):
    """The job's `items` function failed when `Task.add` had it list again."""


class ItemsIgnored(Conflict, UserWarning):
    """A submission's key belongs to a task with other items, so nothing was stored."""


class DatabaseUnavailable(FanoutError):
    """The database cannot be reached, or stopped answering. Trying again later is safe."""


class SchemaError(FanoutError):
    """The database has no Fanout schema, or one that this version cannot use."""


class SchemaTooNew(SchemaError):
    """The schema needs newer code, so waiting will not help."""


class MissingParam(PermanentError, KeyError):
    """A task's params never change, so a run that needs one that is absent is not retried."""

    def __str__(self) -> str:
        return f"the task has no param {self.args[0]!r}"


class Misuse(InvalidInput, PermanentError):
    """A handler or listing asked for something that can never work, so its run is not retried."""
