"""The users of a chaos run: they submit tasks, and pause, resume, cancel and retry them."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from fanout_core import Item
from fanout_core.model.errors import Conflict, DatabaseUnavailable, NotFound
from fanout_core.store.connection.database import patiently
from tests.chaos import economy
from tests.chaos.scripts import ASKING, DEPTH, GROUPS, PRICE, is_plain, scripts

EDITS = ["add", "list_again", "replace", "redo", "refresh"]
STEERINGS = ["pause", "cancel", "cancel_retry", "retry", "max_failed", "pause_itself", *EDITS, None, None, None, None]
REFRESHED = ["call", "shared", "llm"]  # Both steps, and the provider.
# For each queue: the messages below which it gets a slow task, that task's items, and the seconds that they take.
SLOW_WORK = {
    "narrow": (15, 30, (0.02, 0.3)),
    "wide": (30, 40, (0.05, 3)),
    "open": (8, 6, (0.8, 3)),
    "timed": (3, 12, (0.2, 0.4)),
    "async": (8, 20, (0.1, 0.4)),
    "batched": (12, 40, (0.3, 0.8)),
    "asking": (4, 12, (0.05, 0.8)),
    "awaiting": (4, 12, (0.05, 0.8)),
}
FIRST = {"asking": "refresh", "awaiting": "redo"}  # The steering of a queue's first slow task, if it has any.
# `bulk` has no slow work, so its items are prefetched in large sets.
INSTANT_JOBS = ["bulk"] * 10 + ["open"] * 6 + ["wide", "wide", "async", "batched"]
LARGE = 7000  # More than one batch of listing, dispatching and clearing.
TIME_TO_APPEAR = 0.8  # Seconds that a new task is given to fill its queue.


@dataclass
class Order:
    """One task. `halts` are the spans from the return of a pause or cancel until the next action was sent."""

    key: str
    job: str
    params: dict
    listed: bool
    priority: int
    delay: float
    group: str | None
    task: int | None = None
    sent: int = 0  # Retries or edits. One whose reply was lost is sent again.
    edited: frozenset = frozenset()  # The positions that an edit named,
    edited_at: float | None = None  # when it was first sent,
    changed: int | None = None  # and how many items it said that it had changed.
    halts: list = field(default_factory=list)

    @property
    def steering(self):
        return self.params["steering"]


def new_order(rng, key, job, count, seconds, steering):
    params = {"seed": rng.getrandbits(32), "count": count, "seconds": seconds, "job": job}
    # Its levels of subtasks. A task that maps is dispatched a few items at a time, so few large ones do.
    params["depth"] = DEPTH * (
        job not in ("batched", *ASKING) and (bool(seconds) or (count < LARGE and rng.random() < 0.1))
    )
    params |= {"steering": steering, "linger": round(rng.uniform(0, 0.8), 2)}
    params["more"] = rng.randint(1, 10 if seconds else 300) if steering in ("add", "list_again") else 0
    listed = count >= LARGE or rng.random() < 0.5
    return Order(key, job, params, listed, int(rng.random() < 0.1), rng.uniform(0, 0.6), rng.choice(GROUPS))


def plan(seed, items, tasks):
    """At least that many tasks, with `items` instant items between them. One is empty.

    A few large ones have most of the items: an item costs several times as much while a hundred tasks take turns.
    """
    rng = random.Random(f"tasks {seed}")
    large = [LARGE] * min(items * 7 // 8 // LARGE, tasks // 4)
    rest = items - sum(large)
    cuts = sorted(rng.randint(0, rest) for _ in range(tasks - len(large) - 2))
    counts = [*large, 0, *(high - low for low, high in itertools.pairwise([0, *cuts, rest]))]
    rng.shuffle(counts)
    orders = []
    for count, steering in zip(counts, itertools.cycle(STEERINGS)):
        # The items of a task that is stopped for good come on top, since many of them never run.
        for each in [steering, None] if steering in ("cancel", "max_failed") else [steering]:
            job = "bulk" if count == LARGE else rng.choice(INSTANT_JOBS)
            orders.append(new_order(rng, f"instant-{len(orders)}", job, count, None, each))
    return orders


class Users:
    """Each task is submitted and steered on a thread of its own, by a client that waits out every outage."""

    def __init__(self, client, seed):
        self.orders = []
        self.messages = 0  # In the queue, at the latest `keep_busy`.
        self._client = client
        self._rngs = {queue: random.Random(f"{queue} {seed}") for queue in SLOW_WORK}
        self._supplied_at = dict.fromkeys(SLOW_WORK, 0)
        self._economy_tasks, self._economy_at = 0, 0
        self._threads = ThreadPoolExecutor(200)
        self._futures = []
        self._closed = threading.Event()

    def submit(self, order):
        self.orders.append(order)
        self._futures.append(self._threads.submit(self._carry_out, order))

    def keep_busy(self, busy):
        """Give a slow task to each queue that is running low, so that faults find work in flight and caps are full."""
        held = dict(
            self._client.backend.db.rows(
                """SELECT queue_name, count(*) FROM fanout.queue
                   WHERE position >= -1 AND (due_at > now() + '1 minute') IS NOT TRUE GROUP BY 1"""
            )
        )
        self.messages = sum(held.values())
        if time.monotonic() - self._economy_at > economy.EVERY:
            key, steering = f"economy-{self._economy_tasks}", economy.STEERINGS[self._economy_tasks % 3]
            self._economy_tasks, self._economy_at = self._economy_tasks + 1, time.monotonic()
            order = Order(
                key, economy.JOB, {"steering": steering}, False, 0, group=None, delay=self._economy_tasks % 4 / 2
            )
            self._futures.append(self._threads.submit(self._carry_out, order))
        for queue, (low, count, seconds) in SLOW_WORK.items():
            wanting = queue in busy and held.get(queue, 0) < low
            if not self._supplied_at[queue] or (
                wanting and time.monotonic() - self._supplied_at[queue] > TIME_TO_APPEAR
            ):
                rng = self._rngs[queue]
                # The first runs to its end, so that even the shortest run has every kind of work.
                steering = (
                    rng.choice([*STEERINGS, "budget", "budget"]) if self._supplied_at[queue] else FIRST.get(queue)
                )
                order = new_order(rng, f"slow-{rng.getrandbits(48)}", queue, count, seconds, steering)
                self._supplied_at[queue] = time.monotonic()
                self.submit(order)

    def done(self):
        """Whether every action has been taken. An error in one is raised here."""
        for future in [future for future in self._futures if future.done()]:
            self._futures.remove(future)
            with suppress(NotFound):  # The checks report a missing task, unless a failover forgot it.
                future.result()
        return not self._futures

    def close(self):
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _carry_out(self, order):
        if order.job == economy.JOB:
            items = [f"{order.key} {n}" for n in range(economy.ITEMS)]
        else:
            items = None if order.listed else list(scripts(order.params))
        options = {"params": order.params, "key": order.key, "priority": order.priority, "group": order.group}
        options["economy"] = order.job == economy.JOB
        options["max_failed"] = 0 if order.steering == "max_failed" else None
        options["budget"] = {"usd": 3 * PRICE} if order.steering == "budget" else None
        task = self._patiently(lambda: self._client.submit(order.job, items, **options))
        order.task = int(task.id)
        time.sleep(order.delay)
        if order.steering == "pause":
            self._patiently(task.pause)
            halted = time.time()
            time.sleep(3 * order.delay)
            order.halts.append((halted, time.time()))
            self._patiently(task.resume)
        elif order.steering in ("pause_itself", "budget"):
            self._wait(task, lambda status: status.done or status.state == "paused")
            self._patiently(lambda: task.resume(budget={}))
        elif order.steering in ("cancel", "cancel_retry"):
            self._patiently(task.cancel)
            halted = time.time()
            self._wait(task, lambda status: status.closed_at)
            order.halts.append((halted, time.time()))
        elif order.steering in EDITS:
            self._edit(order, task)
        if order.steering in ("retry", "cancel_retry"):
            # Not waiting for on_finish, so that some retries land while it runs.
            self._wait(task, lambda status: status.closed_at)
            with suppress(Conflict):  # The reply to an earlier try was lost.
                self._send(order, task.retry_failed)

    def _edit(self, order, task):
        """Some edits meet a running task, and others reopen a closed one."""
        rng, steering = random.Random(order.params["seed"]), order.steering
        late = steering == "refresh" or rng.random() < 0.4
        self._wait(task, lambda status: status.closed_at if late else status.total is not None)
        data = list(scripts(order.params, order.params["more"]))
        if steering in ("add", "list_again"):
            order.edited = frozenset(range(order.params["count"], len(data)))
        else:
            # A parent that is redone makes a second subtask. The first item is left to show which run listed them.
            fit = is_plain if steering == "replace" else lambda script: "map" not in script
            positions = [position for position, script in enumerate(data) if position and fit(script)]
            order.edited = frozenset(rng.sample(positions, min(len(positions), 8)))
        keys = [str(position) for position in order.edited]

        def refresh_once():
            """A second one would meet the items while they run, and no check could tell which value is right."""
            with suppress(DatabaseUnavailable):
                return task.redo(keys, refresh=REFRESHED)

        edits = {
            "add": lambda: task.add([Item(str(at), script) for at, script in enumerate(data)][-400:], changed="keep"),
            "list_again": lambda: task.add(changed="keep", wait=False),
            "replace": lambda: task.add(
                [Item(key, data[int(key)] | {"edition": 2}) for key in keys], changed="replace"
            ),
            "redo": lambda: task.redo(keys),
            "refresh": refresh_once,
        }
        order.edited_at = time.time()
        order.changed = self._send(order, edits[steering])

    def _send(self, order, action):
        def counted():
            order.sent += 1
            return action()

        return self._patiently(counted)

    def _wait(self, task, condition):
        began = time.monotonic()
        while not condition(self._patiently(task.status)):
            time.sleep(0.3 + min((time.monotonic() - began) / 20, 2))  # A long run has a hundred of these.

    def _patiently(self, call):
        def unless_closed():
            if self._closed.is_set():
                raise InterruptedError
            return call()

        return patiently(unless_closed)
