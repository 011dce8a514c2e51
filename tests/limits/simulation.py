"""A provider, and calls through a limit, on a simulated clock. The pace and the outage are the engine's own."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field

from fanout_core.runtime.limits import outage, pace
from fanout_core.runtime.limits.report import End, Mark, Report

ROUND_TRIP = 0.002  # Seconds until an error comes back.


def at_random(share, status, retry_after=None):
    return lambda now, cost, dice: (status, retry_after) if dice.random() < share else None


def down(since, until, status=503):
    return lambda now, cost, dice: (status, None) if since <= now < until else None


class Bucket:
    """An allowance that refills steadily. `rate` may be a function of the time. `header` rounds the wait it names."""

    def __init__(self, rate, most, header=None):
        self.rate, self.most, self.header = rate if callable(rate) else lambda now: rate, most, header
        self.left, self.at = most, 0

    def __call__(self, now, cost, dice):
        rate = self.rate(now)
        self.left, self.at = min(self.most, self.left + (now - self.at) * rate), now
        if self.left < cost:
            return 429, self.header and self.header((cost - self.left) / rate)
        self.left -= cost


class Window:
    """An allowance for each minute of the clock or, with `sliding`, for any 60 seconds. Or for other `seconds`."""

    def __init__(self, rate, sliding=False, header=None, seconds=60):
        self.most, self.sliding, self.header, self.free_at = seconds * rate, sliding, header, deque()
        self.seconds = seconds

    def __call__(self, now, cost, dice):
        while self.free_at and self.free_at[0] <= now:
            self.free_at.popleft()
        if len(self.free_at) >= self.most:
            return 429, self.header and self.header(self.free_at[0] - now)
        self.free_at.append(now + self.seconds if self.sliding else (now // self.seconds + 1) * self.seconds)


@dataclass
class Played:
    """Each call is its start, its cost and its status."""

    calls: list = field(default_factory=list)
    outages: set = field(default_factory=set)
    fastest: float = 0

    def rate(self, since, until):
        return sum(cost for at, cost, status in self.calls if since <= at < until and status == 200) / (until - since)

    def refused(self, since=0):
        statuses = [status for at, _, status in self.calls if at >= since]
        return statuses.count(429) / len(statuses)


def play(seconds, *troubles, concurrency=100, rate=math.inf, latency=1.0, costs=lambda dice: 1, backoff=10, seed=0):
    """There is always another item to call for. Each of `troubles` may give a status and a wait for a call."""
    dice, played, items = random.Random(seed), Played(), itertools.count()
    found, trouble = pace.Pace(), outage.Outage()
    under_way, now, calls, total, answered = [], 0.0, 0, 0.0, 0
    started_at, last_cost, shut_until = -math.inf, 0, 0
    while now < seconds:
        assert calls < 2000 + 1000 * now, "the calls spin"
        turn = max(now, shut_until, started_at + last_cost / min(rate, found.rate or math.inf))
        if probe := trouble.holds(now):
            turn = math.inf if any(end.probe for _, _, end in under_way) else max(turn, trouble.probe_at)
        ends, has_answers = [], False
        if len(under_way) < concurrency and (not under_way or turn <= under_way[0][0]):
            now = started_at = turn
            calls, last_cost = calls + 1, costs(dice)
            total += last_cost
            status, wait = next(filter(None, (each(now, last_cost, dice) for each in troubles)), (200, None))
            played.calls.append((now, last_cost, status))
            kind = {200: "silent", 429: "refused"}.get(status, "failed")
            end = End(
                kind, Mark(calls, total - last_cost, now), now, last_cost, str(next(items)), wait, probe, status == 503
            )
            takes = latency * dice.uniform(0.5, 1.5) if status == 200 else ROUND_TRIP
            heapq.heappush(under_way, (now + takes, calls, end._replace(backoff=backoff, patience=3600)))
        else:
            now, number, end = heapq.heappop(under_way)
            if has_answers := end.kind == "silent":
                answered = max(answered, number)
            else:
                ends = [end]
            shut_until = max(shut_until, now + pace.hold_for(found, end))
        report = Report(Mark(calls, total, now), answered, has_answers, ends)
        found, trouble = pace.follow(found, report, rate), outage.follow(trouble, report)
        played.outages |= {trouble.since} - {None}
        played.fastest = max(played.fastest, found.rate or 0)
    return played
