"""Checks on the names and numbers that users give."""

import math
import re
from dataclasses import dataclass

from fanout_core.model.errors import InvalidInput

NAME_LIMIT = 63  # Names become Prometheus labels and index keys.
GROUP_LIMIT = 200
MAX_SECONDS = 365 * 86400  # A longer delay or timeout is a mistake of units.
MAX_INTEGER = 2**31 - 1

_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_UNITS = {
    **_SECONDS_IN,
    **{f"{word}s": seconds for word, seconds in _SECONDS_IN.items()},
    **{word[0]: seconds for word, seconds in _SECONDS_IN.items()},
    "sec": 1,
    "min": 60,
}
_NUMBER = r"\d[\d_]*(?:\.\d+)?"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", re.ASCII)
_RATE = re.compile(rf"\s*({_NUMBER})\s*(?:/|per)\s*({_NUMBER})?\s*([a-z]+)\s*", re.ASCII)


@dataclass(frozen=True)
class Rate:
    """`amount` units of cost in any `period` seconds."""

    amount: float
    period: float

    @classmethod
    def parse(cls, text: str) -> "Rate":
        """Read "600/minute", "50/s" or "100/10s"."""
        match = _RATE.fullmatch(text.lower()) if isinstance(text, str) else None
        if match and match[3] in _UNITS:
            amount, count = (float(number.replace("_", "")) for number in (match[1], match[2] or "1"))
            period = count * _UNITS[match[3]]
            if 0 < amount < math.inf and 0 < period <= MAX_SECONDS:
                return cls(amount, period)
        raise InvalidInput(f"the rate {text!r} is not like '600/minute' (second, minute, hour or day)", "rate")

    def amount_in(self, seconds: float) -> float:
        return self.amount * seconds / self.period

    def __str__(self) -> str:
        unit = next((word for word, seconds in _SECONDS_IN.items() if seconds == self.period), f"{self.period:g}s")
        return f"{self.amount:.12g}/{unit}"


def check_name(name: object, what: str) -> str:
    """Return the name of a queue, limit or job, or raise InvalidInput."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name) and len(name) <= NAME_LIMIT):
        rule = f"[a-z][a-z0-9_]*, in at most {NAME_LIMIT} characters"
        raise InvalidInput(f"the {what} name {name!r:.80} must match {rule}", what)
    return name


def check_group(group: object) -> str:
    """Return the name of a group, or raise InvalidInput."""
    if not (
        isinstance(group, str) and 0 < len(group) <= GROUP_LIMIT and group.isprintable() and group == group.strip()
    ):
        rule = f"text of 1 to {GROUP_LIMIT} printable characters, with no space at either end"
        raise InvalidInput(f"a group must be {rule}, not {group!r:.80}", "group")
    return group


def check_integer(value: object, field: str, lowest: int, highest: int = MAX_INTEGER) -> int:
    """Return a whole number that is at least `lowest` and fits the database, or raise InvalidInput."""
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        span = f"from {lowest:,} to {highest:,}"
        raise InvalidInput(f"{field} must be a whole number {span}, not {value!r:.60}", field)
    return value


def check_economy(value: object) -> float:
    """The seconds for which calls may wait for a provider's batch: 0 for False, and infinity for True."""
    if isinstance(value, bool):
        return math.inf if value else 0
    if not (isinstance(value, int | float) and 0 < value <= MAX_SECONDS):
        problem = f"economy must be True, False or a number of seconds up to {MAX_SECONDS:,}, not {value!r:.60}"
        raise InvalidInput(problem, "economy")
    return value


def check_seconds(value: object, field: str, *, zero: bool = True) -> float:
    """Return a duration in seconds, or raise InvalidInput."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_SECONDS:
        raise InvalidInput(f"{field} must be a number of seconds from 0 to {MAX_SECONDS:,}, not {value!r:.60}", field)
    if not (value or zero):
        raise InvalidInput(f"{field} must be more than 0 seconds", field)
    return float(value)


def check_burst(burst: object, rate: Rate | None) -> float:
    """Return how much of a limit's rate may start at once, or raise InvalidInput."""
    if burst and rate is None:
        raise InvalidInput("a limit's burst needs a rate", "burst")
    most = rate.amount if rate else 0
    if isinstance(burst, bool) or not isinstance(burst, int | float) or not 0 <= burst <= most:
        raise InvalidInput(f"burst must be a number from 0 to the rate's {most:,.15g}, not {burst!r:.60}", "burst")
    return float(burst)


def parse_size(text: object) -> int:
    """Read an amount of memory as bytes. M and G are powers of ten, and Mi and Gi of two, as in Kubernetes."""
    if found := _SIZE.fullmatch(str(text).strip().lower()):
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
        if size >= 1_000_000:  # Less is a mistake of units.
            return size
    raise InvalidInput(f"a size must be 1M or more, with a unit, such as 512Mi or 2G, not {text!r:.60}")


def parse_max_failed(value: int | str | None) -> tuple[int | None, float | None]:
    """Read a count or "5%" as (count, percent)."""
    if value is None:
        return None, None
    if not isinstance(value, str):
        return check_integer(value, "max_failed", 0), None
    if re.fullmatch(r"\s*\d{1,9}\s*", value, re.ASCII):
        return int(value), None
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", value, re.ASCII)
    if match and float(match[1]) <= 100:
        return None, float(match[1])
    raise InvalidInput(f"max_failed must be a count or a share such as '5%', not {value!r:.60}", "max_failed")


def parse_task_id(text: str) -> int | None:
    """The number that the store knows a task by, or None if no task could have this id."""
    return int(text) if re.fullmatch(r"[1-9]\d{0,17}", text, re.ASCII) else None
