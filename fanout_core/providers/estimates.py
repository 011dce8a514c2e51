"""How many tokens a call will take, judged by this process's earlier calls of the same job and model."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

_REMEMBERED = 200  # Calls, roughly.
_FIRST_GUESS = 0.25  # Input tokens for each character.
_FIRST_OUTPUT = 1000


class Tokens(NamedTuple):
    """`input` includes `cached`."""

    input: int
    output: int
    cached: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output


@dataclass
class Estimate:
    """The totals of the latest calls. Under a budget, the first call goes alone, and is the `trial`."""

    calls: float = 0
    size: float = 0
    input: float = 0
    output: float = 0
    cached: float = 0
    usd: float = 0
    trial: object = None
    tried = False  # A trial has been answered, if perhaps with no usage.

    def of(self, size: int, most_output: int | None) -> Tokens:
        if not self.calls:
            return Tokens(round(size * _FIRST_GUESS), most_output or _FIRST_OUTPUT)
        output = round(self.output / self.calls)
        share = size / max(self.size, 1)
        return Tokens(round(share * self.input), min(output, most_output or output), round(share * self.cached))

    def usd_of(self, size: int) -> Decimal:
        return Decimal(f"{self.usd * size / max(self.size, 1):.12g}")


class Estimates:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: defaultdict[tuple[str, str | None], Estimate] = defaultdict(Estimate)

    def get(self, job: str, model: str | None) -> Estimate:
        with self._lock:
            return self._known[job, model]

    def learn(self, estimate: Estimate, size: int, used: Tokens, usd: Decimal | None = None) -> None:
        with self._lock:
            kept = min(1, _REMEMBERED / (estimate.calls + 1))
            estimate.size = (estimate.size + size) * kept
            estimate.input = (estimate.input + used.input) * kept
            estimate.output = (estimate.output + used.output) * kept
            estimate.cached = (estimate.cached + used.cached) * kept
            estimate.usd = (estimate.usd + float(usd or 0)) * kept
            estimate.calls = (estimate.calls + 1) * kept

    def take_turn(self, estimate: Estimate, call: object) -> bool:
        """Whether this call may go under a budget. If it has become the trial, it must clear that when it ends."""
        with self._lock:
            if estimate.calls or estimate.tried:
                return True
            estimate.trial = estimate.trial or call
            return estimate.trial is call
