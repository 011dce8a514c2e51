"""Permits that a line has been given in advance, while its limits are calm and far from their bounds."""

import operator
import threading
import time
from collections.abc import Callable, Sequence

from fanout_core.runtime.limits.permit import Permit

LASTS = 1.0  # Seconds from the statement that gave it.


class Room:
    """Handlers' threads take and return its permits with no statement. It calls `on_use` when it first has news."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self._on_use = on_use
        self._lock = threading.Lock()
        self._size = self._in_use = 0
        self._until = 0.0
        self._costs_left: Sequence[float] = ()  # For each key.
        self._started: list[Permit] = []
        self._ended: list[Permit] = []

    def take(self, permit: Permit) -> bool:
        with self._lock:
            left = list(map(operator.sub, self._costs_left, permit.costs.values()))
            if self._in_use >= self._size or time.monotonic() > self._until or min(left) < 0:
                return False
            self._costs_left = left
            self._in_use += 1
            permit.room = self
            self._note(self._started, permit)
            return True

    def give_back(self, permit: Permit) -> None:
        with self._lock:
            self._in_use -= 1
            self._note(self._ended, permit)

    def open(self, size: int, costs: Sequence[float], given_at: float) -> None:
        """Calls that have started since `collect` count against the new costs."""
        with self._lock:
            for permit in self._started:
                costs = list(map(operator.sub, costs, permit.costs.values()))
            self._size, self._costs_left, self._until = size, costs, given_at + LASTS

    def close(self) -> None:
        with self._lock:
            self._size = 0

    def collect(self) -> tuple[list[Permit], list[Permit], int, int | None]:
        """The calls that have started and ended since last time, the permits in use, and if it is open the rest."""
        with self._lock:
            started, ended, self._started, self._ended = self._started, self._ended, [], []
            return started, ended, self._in_use, max(self._size - self._in_use, 0) if self._size else None

    def _note(self, calls: list[Permit], permit: Permit) -> None:
        if not (self._started or self._ended):
            self._on_use()
        calls.append(permit)
