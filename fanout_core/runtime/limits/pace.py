"""Finding the pace that a provider accepts, from the calls that it refuses. These are pure functions.

Enough refusals lower the pace to just under what was accepted between them. That is a trial: if a like share is refused
even then, refusals come at random, and that share is allowed for. Otherwise the pace rises again, by steps that grow.
"""

import math
from typing import NamedTuple

from fanout_core.runtime.limits.report import End, Mark, Report

_EVIDENCE, _IN_A_ROW = 8, 5  # Refusals.
_MOST_RANDOM = 0.5  # A larger share is never taken for chance.
_RANDOM_FOR = 120.0  # Seconds, after which a slower pace is tried again.
_FORGET_AFTER = 150  # Calls with no refusal.
_IDLE = 20.0  # Seconds. A longer pause between two refusals is no measure of what the provider accepts.
_CUT = 0.97
_FIRST_GUESS = 8  # Calls a second.
_SLOWEST = 0.2  # Calls a second, when every call is refused. That says little of a pace.
_GENTLE, _DOUBLE = 0.001, 1.0  # The least and the most by which a step raises the pace.
_ROUGH = 0.08  # The first step after a measure that was taken among bursts, and may be well off.
_STEP_CALLS = 3
_SHORTEST_STEP = 0.5  # Seconds, unless the pace is doubling.


class Refusals(NamedTuple):
    """How many calls have been refused, their cost, and the starts of the first and the last of them."""

    calls: int = 0
    cost: float = 0
    first: Mark = Mark()
    last: Mark = Mark()

    @property
    def sent(self) -> int:
        """The calls after the first refused one, up to the last."""
        return max(self.last.calls - self.first.calls, 1)

    @property
    def share(self) -> float:
        return (self.calls - 1) / self.sent

    @property
    def accepted(self) -> float:
        """The cost in a second that the provider took meanwhile."""
        refused = self.cost * (1 - 1 / self.calls)
        taken = self.last.cost - self.first.cost - refused if self.share < 1 else 0
        return taken / max(self.last.at - self.first.at, 1e-3)


class Pace(NamedTuple):
    rate: float | None = None  # Units of cost in a second.
    rise: float = _GENTLE  # The share by which the next step raises it.
    step: Mark = Mark()  # When the present step began.
    lowered_after: int = 0  # Calls up to this one say nothing of the present pace.
    guessed: Mark = Mark()  # When it was last lowered, if that was by a guess.
    refusals: Refusals = Refusals()
    share_before: float = 0  # During a trial, the share that was refused before it.
    second_trial: bool = False
    random_share: float = 0
    random_at: float = 0  # When refusals were last found to come at random.


def follow(pace: Pace, report: Report, declared: float = math.inf) -> Pace:
    """`declared` is the rate in force, in a second."""
    now = report.now
    if pace.random_at and now.at > pace.random_at + _RANDOM_FOR:
        # Waits stay their items' own for as long again, while a slower pace is tried.
        pace = pace._replace(
            random_share=0, random_at=pace.random_at if now.at < pace.random_at + 2 * _RANDOM_FOR else 0
        )
    refused = [end for end in report.ends if end.kind == "refused" and end.start.calls > pace.lowered_after]
    refusals = Refusals() if any(end.kind == "failed" and end.probe for end in report.ends) else pace.refusals
    for end in refused:
        if end.start.at - refusals.last.at > _IDLE + (end.start.cost - refusals.last.cost) / (pace.rate or math.inf):
            refusals = Refusals()
        first, last = (refusals.first, refusals.last) if refusals.calls else (end.start, end.start)
        refusals = Refusals(
            refusals.calls + 1, refusals.cost + end.cost, min(first, end.start, key=_time), max(last, end.start)
        )
    for end in report.ends:
        if end.kind == "unused" and refusals.calls:  # A hold cancelled its grant, so the provider never saw it.
            calls, cost, at = refusals.first
            refusals = refusals._replace(first=Mark(calls + 1, cost + end.cost, at))
    dear = any(hold_for(pace, end) for end in refused)
    if _are_too_many(refusals, pace.random_share, dear):
        return _judge(pace, refusals, now, declared, dear)
    if (not refused and now.calls - refusals.last.calls > _FORGET_AFTER) or refusals.calls > 4 * _EVIDENCE:
        refusals = Refusals()
    pace = pace._replace(refusals=refusals)

    if pace.rate is None:
        return pace
    if pace.share_before:
        calm_calls = now.calls - max(refusals.last.calls, pace.lowered_after)
        return pace if calm_calls < min(_EVIDENCE / pace.share_before, _FORGET_AFTER) else pace._replace(share_before=0)
    if any(hold_for(pace, end) * pace.rate > 2 * end.cost for end in refused):
        # Such a refusal makes every worker wait, so the pace steps back without waiting for more of them.
        rate = 0.93 * pace.rate / (1 + pace.rise)
        return pace._replace(rate=rate, rise=_GENTLE, step=now, lowered_after=now.calls, guessed=Mark())
    if refused and not pace.random_share:
        return pace._replace(step=now)
    return _raise(pace, pace.rate, now, declared)


def _time(mark: Mark) -> float:
    return mark.at


def hold_for(pace: Pace, end: End) -> float:
    """For how many seconds no call may start. The wait that comes with a refusal at random is its own item's alone."""
    at_random = pace.random_at and end.start.at < pace.random_at + 2 * _RANDOM_FOR
    return (end.retry_after or 0) if end.kind == "refused" and not at_random else 0


def _are_too_many(refusals: Refusals, random_share: float, dear: bool) -> bool:
    """A small share costs little, so it takes more refusals. `dear` ones hold the limit, and cost much at any share."""
    expected = random_share * refusals.sent
    beyond_chance = refusals.calls - 1 > expected + 3 * math.sqrt(expected)
    is_close = 0.4 < refusals.share < 0.75 and not dear  # Chance could put it on either side of _MOST_RANDOM.
    enough = refusals.calls >= (_IN_A_ROW if refusals.share >= 1 else 2 * _EVIDENCE if is_close else _EVIDENCE)
    return enough and (dear or refusals.calls * refusals.share >= 1) and beyond_chance


def _judge(pace: Pace, refusals: Refusals, now: Mark, declared: float, dear: bool) -> Pace:
    first, last = refusals.first, refusals.last
    if pace.rate and last.cost - first.cost > 4 * pace.rate * (last.at - first.at) and last.at < pace.step.at + 1:
        return pace._replace(refusals=Refusals())  # These started before the workers had heard of the present pace.
    fresh = Pace(pace.rate, _DOUBLE, now, now.calls, random_at=pace.random_at)
    alike = pace.share_before / 2 < refusals.share < min(pace.share_before * 3, _MOST_RANDOM)
    # A first measure that was too high looks the same, and to ignore a provider's waits by mistake costs many refusals.
    if alike and (pace.second_trial or not dear):
        return fresh._replace(random_share=min(max(refusals.share, pace.share_before), _MOST_RANDOM), random_at=now.at)
    cost = refusals.cost / refusals.calls
    before = min(pace.rate or math.inf, declared)
    guess = before / 4 if pace.rate else min(cost * _FIRST_GUESS, before / 2)
    is_most = refusals.share > _MOST_RANDOM
    # Too little to measure by. A guess that is too low is soon doubled.
    if refusals.accepted <= (guess if is_most else 0) or (is_most and not pace.rate and last.at - first.at < 0.1):
        taken, seconds = now.cost - pace.guessed.cost - refusals.cost, now.at - pace.guessed.at
        # Doubling is far past an allowance for each second before that shows, so guesses could follow each other for
        # ever. But what was accepted from one to the next is a measure.
        if pace.guessed.calls and taken >= _STEP_CALLS * cost and _SHORTEST_STEP < seconds < _IDLE:
            return fresh._replace(rate=_CUT * min(taken / seconds, before), rise=_ROUGH)
        return fresh._replace(rate=max(guess, min(before, cost * _SLOWEST)) or None, guessed=now)
    rate = _CUT * min(refusals.accepted, before)
    if is_most or (pace.rate and pace.rise == _DOUBLE):  # The measure is rough, so refusals after it prove nothing.
        return fresh._replace(rate=rate, rise=_ROUGH)
    return fresh._replace(
        rate=rate, rise=_GENTLE if pace.rate else _ROUGH, share_before=refusals.share, second_trial=alike
    )


def _raise(pace: Pace, rate: float, now: Mark, declared: float) -> Pace:
    seconds, doubling = now.at - pace.step.at, pace.rise == _DOUBLE
    if now.calls - pace.step.calls < _STEP_CALLS or seconds < (0.1 if doubling else _SHORTEST_STEP):
        return pace
    holds_nothing_back = doubling and not pace.refusals.calls and rate > 64 * (now.cost - pace.step.cost) / seconds
    if (rate := rate * (1 + pace.rise)) >= declared or holds_nothing_back:
        return Pace(random_share=pace.random_share, random_at=pace.random_at)
    return pace._replace(rate=rate, rise=min(pace.rise * 1.07, _DOUBLE), step=now)
