"""The calls of one process that ask for the same limits."""

import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from fanout_core.model.catalog import LimitConfiguration
from fanout_core.runtime.limits import room
from fanout_core.runtime.limits.permit import Permit
from fanout_core.store.run.permits import Reply, Request

_LONGEST_HEAD = 500  # The most calls that one statement asks for.


class Line:
    """Its groups take turns, and each group's calls go in order. Other threads use only its room.

    The first `retaken` keys are those of outer blocks, whose rate its calls take again because they had to wait.
    """

    def __init__(
        self,
        number: int,
        keys: tuple[str, ...],
        retaken: int,
        limits: Sequence[LimitConfiguration],
        on_room_use: Callable[["Line"], None],
    ) -> None:
        self.room = room.Room(lambda: on_room_use(self))
        self.used_at = 0.0  # When a call last came.
        self.number = number
        self.keys = keys
        self.retaken = retaken
        self.names = [key.partition("/")[0] for key in keys]
        self.in_use = self.probing = self.waiting = 0
        self.ask_at = math.inf
        self.blocked: Reply | None = None  # The latest reply, if it made a call wait.
        self._most = [limit.rate.amount if limit.rate else "Infinity" for limit in limits]
        self._patience = [limit.patience for limit in limits]
        self._bursts = [limit.burst for limit in limits]
        self._groups: OrderedDict[str, OrderedDict[Permit, None]] = OrderedDict()
        self._tasks: Counter[int | None] = Counter()
        self._items: Counter[int] = Counter()
        self._likely = 0  # How many calls the next statement may be granted.
        self._switches = 0  # How often the key that blocks it has changed since its last grant.

    def __iter__(self) -> Iterator[Permit]:
        return (permit for group in self._groups.values() for permit in group)

    @property
    def is_long(self) -> bool:
        """Whether its waiters are already enough to keep the limit busy."""
        if not self.blocked:
            return False
        if self.blocked.retry_in is None:
            return self.waiting >= self.in_use
        return self.blocked.held or self.blocked.retry_in + self.waiting * (self.blocked.spacing or 0) > 1

    @property
    def waits_for_own_limit(self) -> bool:
        """Whether the key that blocks it is one group's."""
        return self.blocked is not None and "/" in self.keys[self.blocked.blocker or 0]

    @property
    def can_doze(self) -> bool:
        """Whether it keeps no other group waiting, and will ask again untold: at a known time, or as its call ends."""
        return self.waits_for_own_limit and bool(self.in_use or (self.blocked and self.blocked.retry_in is not None))

    def add(self, permit: Permit, first: bool = False) -> None:
        claim, self.used_at = permit.claim, time.monotonic()
        group = self._groups.setdefault(claim.group, OrderedDict())
        group[permit] = None
        if first:
            group.move_to_end(permit, last=False)
            self._groups.move_to_end(claim.group, last=False)
        self._count(permit, 1)

    def remove(self, permit: Permit, served: bool = False) -> None:
        name = permit.claim.group
        del self._groups[name][permit]
        if not self._groups[name]:
            del self._groups[name]
        elif served:
            self._groups.move_to_end(name)
        self._count(permit, -1)

    def hold(self, permit: Permit, change: int) -> None:
        """Count a permit that is now in use, or with -1 no longer is."""
        self.in_use += change
        self.probing += change * permit.probe
        self._likely += change < 0

    def ask_by(self, seconds: float) -> None:
        self.ask_at = min(self.ask_at, time.monotonic() + seconds)

    def head(self) -> list[Permit]:
        """The calls to ask for next. Sending all of a long line each time would cost more than it grants."""
        size = min(2 * self._likely + 4, _LONGEST_HEAD) if self.blocked else _LONGEST_HEAD
        turns = deque(iter(group) for group in islice(self._groups.values(), size))
        head: list[Permit] = []
        while turns and len(head) < size:
            if permit := next(turns[0], None):
                head.append(permit)
                turns.rotate(-1)
            else:
                turns.popleft()
        return head

    def request(self, head: list[Permit], in_room: int, spare: int | None, may_have_room: bool) -> Request:
        busy = may_have_room and not self.retaken and time.monotonic() < self.used_at + room.LASTS
        size = max(2 * (self.in_use + in_room + self.waiting), in_room + (spare or 0), 2)
        outer = self.names[: self.retaken]
        # A line that is sent back and forth between two busy limits might never find both free.
        insist = self._switches >= 2 and not (self.blocked and self.blocked.held)
        return Request(
            self.number,
            self.keys,
            self.retaken,
            self._most,
            self._patience,
            self._bursts,
            self.in_use + in_room,
            self.probing,
            self.waiting,
            self._tasks,
            insist,
            [permit.claim.message_id for permit in head],
            [permit.claim.token for permit in head],
            [cost for permit in head for cost in (*map(permit.outer.__getitem__, outer), *permit.costs.values())],
            spare,
            size if busy else None,
        )

    def note(self, reply: Reply) -> None:
        if reply.answers or not self.blocked:
            self._switches = 0
        elif reply.blocker != self.blocked.blocker:
            self._switches += 1
        self._likely = len(reply.answers)
        self.blocked = None if reply.blocker is None else reply

    def _count(self, permit: Permit, change: int) -> None:
        claim = permit.claim
        self.waiting += change
        before = self._items[claim.token]
        self._items[claim.token] = before + change
        if not (before and before + change):
            self._tasks[claim.task_id] += change
            if change < 0:
                del self._items[claim.token]
                if not self._tasks[claim.task_id]:
                    del self._tasks[claim.task_id]
