"""How much more a process can take on: for its threads, and for each queue that has `per_process`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from fanout_core.model.catalog import QueueConfiguration
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.limits.waiters import Waiters
from fanout_core.store.run.claims import ClaimRequest

_WINDOW = 0.05  # Prefetch only what should start within this many seconds, or one pod would hoard a small task.
_QUICK = _WINDOW / 2  # Items that take longer gain nothing from a prefetch.
_MOST_PREFETCHED = 600  # For a queue. Larger sets make no faster statements.
_MOST_AT_ONCE = 250  # Of a queue with `per_process`, in one claim. Other processes get their share in between.
_GATHER = 1e-5  # Seconds that outcomes gather, for each item under way on a queue with `per_process`.
_STORED_IN_A_SECOND = 20e6  # Characters. A large result makes its item slow, and so keeps it from being prefetched.


class Room(NamedTuple):
    """`threads` includes those that wait for a limit, and `idle_threads` does not."""

    threads: int
    idle_threads: int
    spares: dict[str, int]  # For each queue whose items are quick, how many more of them to hold.
    on_threads: Counter[str]  # Each queue's items that have a thread, or wait for a limit on one.
    entries: int


class Capacity:
    """Only the dispatcher's thread uses it.

    An item that waits for a limit keeps its thread, so another queue may have an extra thread in its place. No queue
    has more items under way than the process has threads.
    """

    def __init__(self, threads: int, configuration: Callable[[str], QueueConfiguration]) -> None:
        self.waiters = Waiters()
        self._own_items = 0
        self._threads = threads
        self._configuration = configuration
        self._own: Counter[str] = Counter()
        self._on_threads: dict[int, Claim] = {}
        self._durations: dict[str, float] = {}
        self._per_process: dict[str, int] = {}

    def serve(self, queue: str) -> None:
        if per_process := self._configuration(queue).per_process:
            self._per_process[queue] = per_process

    def is_own(self, queue: str) -> bool:
        return queue in self._per_process

    def add(self, claims: list[Claim], room: Room) -> None:
        """Decide where each new claim runs."""
        idle = room.idle_threads
        for claim in claims:
            if claim.counts_in_cap and claim.queue_name in self._per_process:
                claim.extra = True
                self._own[claim.queue_name] += 1
                self._own_items += 1
                continue
            self._on_threads[claim.token] = claim
            if claim.counts_in_cap and claim.queue_name in room.spares:
                claim.quick = True
            else:
                idle -= 1
                claim.extra = idle < 0 and room.threads > room.idle_threads

    def remove(self, claim: Claim) -> None:
        if self._on_threads.pop(claim.token, None) is None:
            self._own[claim.queue_name] -= 1
            self._own_items -= 1

    def learn(self, ended: list[Claim]) -> set[str]:
        """Move each queue's expected duration halfway to the mean of these runs. Returns those first found quick."""
        seconds: defaultdict[str, list[float]] = defaultdict(list)
        for claim in ended:
            if claim.started_at and claim.counts_in_cap and not (claim.followers or claim.follows):
                seconds[claim.queue_name].append(claim.ended_at - claim.started_at + claim.size / _STORED_IN_A_SECOND)
        known = set(self._durations)
        for queue in seconds.keys() - self._per_process.keys():
            mean = sum(seconds[queue]) / len(seconds[queue])
            self._durations[queue] = (self._durations.get(queue, mean) + mean) / 2
        return {queue for queue in self._durations.keys() - known if self._durations[queue] < _QUICK}

    def forget(self, queues: Collection[str]) -> None:
        for queue in queues:
            self._durations.pop(queue, None)

    def forget_all_but(self, queues: set[str]) -> None:
        """The other queues have run dry, and their next tasks may be nothing like their last."""
        if dry := self._durations.keys() - queues:
            self.forget(dry - {claim.queue_name for claim in self._on_threads.values()})

    def room(self, now: float, entries: int) -> Room:
        """`entries` is the most claims that the process can take."""
        threads = idle = self._threads
        ahead: Counter[str] = Counter()
        on_threads: Counter[str] = Counter()
        for claim in self._on_threads.values():
            if claim.ended_at:
                continue
            if claim.quick and not 0 < claim.started_at < now - _WINDOW:
                ahead[claim.queue_name] += 1
                continue
            on_threads[claim.queue_name] += claim.counts_in_cap
            threads -= not (claim.counts_in_cap and claim.token in self.waiters.tokens)
            idle -= not claim.extra
        threads = max(0, min(threads, entries))
        idle = max(0, min(idle, threads))
        entries -= threads
        spares = {}
        # A prefetched claim waits for one of the Worker's own threads, so it needs one of those to be idle.
        for queue, duration in self._durations.items() if idle or not threads else ():
            if duration < _QUICK:
                target = min(int(idle * (1 + _WINDOW / max(duration, 1e-6))), _MOST_PREFETCHED)
                spares[queue] = max(0, min(target - ahead[queue], entries))
                entries -= spares[queue]
        return Room(threads, idle, spares, on_threads, entries // max(len(self._per_process), 1))

    def time_to_gather(self) -> float:
        """Seconds for which outcomes may gather before the next statement, and leave no place idle for long."""
        if self._own_items > 100:
            return min(self._own_items * _GATHER, _QUICK)
        if len(self._on_threads) <= self._threads:
            return 0
        ahead = (claim for claim in self._on_threads.values() if claim.quick and not claim.started_at)
        return min(sum(self._durations.get(claim.queue_name, 0) for claim in ahead) / self._threads / 2, _QUICK)

    def request(self, queue: str, freed: int, room: Room) -> ClaimRequest:
        if per_process := self._per_process.get(queue):
            return ClaimRequest(queue, 0, freed, min(per_process - self._own[queue], _MOST_AT_ONCE, room.entries), True)
        return ClaimRequest(queue, room.spares.get(queue, 0), freed, max(self._threads - room.on_threads[queue], 0))

    def actors_to_avoid(self) -> set[str]:
        """Those whose items wait for a held limit in half of their queue's places. The rest is left to other jobs."""
        return {
            actor
            for (queue, actor), number in self.waiters.held.items()
            if 2 * number
            >= min(self._per_process.get(queue, self._threads), self._configuration(queue).concurrency or 2**31)
        }
