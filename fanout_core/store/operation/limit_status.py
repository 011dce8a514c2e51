"""What a limit has learned of its provider, and the words for it. Durations are seconds."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fanout_core.model.values import HoldReason


@dataclass(frozen=True)
class Outage:
    """Calls have met outage errors for `seconds`, and `error` is the latest."""

    error: str | None
    seconds: float
    probing: bool  # A probe is under way.
    next_probe_in: float | None  # None once the patience has run out.
    patience_left: float


@dataclass(frozen=True)
class KeyStatus:
    """How a limit stands for one group, or for all. A task with no group is a group of its own, named by `task`."""

    limit: str
    group: str | None
    task: str | None
    running: int
    waiting: int
    held: HoldReason | None
    outage: Outage | None
    shut_for: float  # What is left of a 429's hold or a Retry-After.
    found_rate: float | None  # Units of cost in a second, if 429s have lowered the pace.
    message: str | None  # The same, for people. None if all is well.

    @property
    def owner(self) -> str | None:
        """Whose it is, in words. None if all tasks share it."""
        return f"the group {self.group}" if self.group else self.task and f"task {self.task}"


def to_key_status(found: dict[str, Any]) -> KeyStatus:
    """Read a row of fanout.key_status."""
    limit, _, group = found["key"].partition("/")
    task = group.removeprefix(" task ") if group.startswith(" ") else None
    outage = found["outage"] and Outage(**found["outage"])
    shut_for, found_rate = found["shut_for"], found["found_rate"]
    return KeyStatus(
        limit,
        None if task else group or None,
        task,
        found["running"],
        found["waiting"],
        found["held"],
        outage,
        shut_for,
        found_rate,
        _message(outage, shut_for, found_rate),
    )


def span(seconds: float) -> str:
    whole = math.ceil(seconds)
    return f"{whole} s" if whole < 120 else str(timedelta(seconds=whole))


def pace(per_second: float) -> str:
    """In the shortest unit of time that holds at least 1."""
    units = (("second", 1), ("minute", 60), ("hour", 3600))
    unit, seconds = next((each for each in units if per_second * each[1] >= 1), units[-1])
    amount = per_second * seconds
    return f"{amount:,.0f}/{unit}" if amount >= 100 else f"{amount:.3g}/{unit}"


def _message(outage: Outage | None, shut_for: float, found_rate: float | None) -> str | None:
    """The provider's error comes last, since it may be long and be cut off."""
    parts = []
    if outage and outage.next_probe_in is not None:
        parts.append(f"held by an outage for {span(outage.seconds)} so far")
        if outage.probing:
            parts.append("a probe is under way")
        elif outage.next_probe_in:
            parts.append(f"next probe in {span(outage.next_probe_in)}")
        else:
            parts.append("the next call is a probe")
    else:
        if shut_for:
            parts.append(f"held for {span(shut_for)} more by a 429 or a Retry-After")
        if outage:
            parts.append(f"past its patience in an outage of {span(outage.seconds)}, so errors spend retries")
    if found_rate is not None:
        parts.append(f"slowed to {pace(found_rate)} by 429s")
    if outage and outage.error:
        parts.append(f"last error: {outage.error}")
    return "; ".join(parts) or None
