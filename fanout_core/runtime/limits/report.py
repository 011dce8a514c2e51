"""What a process tells a limit of its calls. Times are seconds on the database's clock."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Mark(NamedTuple):
    """A moment, with how many calls the limit had started by then, and their cost. So a call's mark has its number."""

    calls: int = 0
    cost: float = 0
    at: float = 0


class End(NamedTuple):
    """A call with no answer: it got a 429, met an outage error, says nothing either way, or was never made."""

    kind: Literal["refused", "failed", "silent", "unused"]
    start: Mark = Mark()
    asked_at: float = 0
    cost: float = 1
    item: str = ""
    retry_after: float | None = None
    probe: bool = False
    general: bool = False  # No request brings its error about,
    spent: bool = False  # and that error is spent credit.
    first_attempt: bool = True
    backoff: float = 0  # Its job's.
    patience: float = 0  # Its limit's.


class Report(NamedTuple):
    now: Mark
    answered: int  # The number of the latest call that the provider has answered, in any process.
    has_answers: bool = False
    ends: Sequence[End] = ()
