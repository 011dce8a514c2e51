"""Telling an outage from failures by chance, and when to probe it. These are pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

from fanout_core.runtime.limits.report import End, Report

_SHORTEST_ROW, _LONGEST_ROW = 5, 30  # Failed calls in a row that make an outage.
_FEWEST_ITEMS = 3  # Unless the error is general, fewer may each be at fault themselves.
_CHANCE = 1e-6  # A row that is likelier than this, given the failures before it, is no outage.
_RECENT = 200  # Calls.
_MOST_ROWS = 60
_SHORTEST_GAP = 0.01  # Seconds.
_SHORTEST_FREE_GAP = 0.15  # Seconds, for probes that spend no retry. A short backoff would make them a flood.
_LONGEST_GAP = 6  # Backoffs.
LONG_WAIT = 5.0  # A general error that names a wait of over this many seconds is an outage by itself.
LAPSE = 60.0  # An outage that nobody has probed for this many seconds, and for a gap, is left from an earlier task.


class Row(NamedTuple):
    """Calls that started one after another, none of which was answered."""

    first: int
    last: int
    failures: int
    items: Sequence[str]


class Outage(NamedTuple):
    """It holds the limit until `patient_until`, and lasts until a call after `after` is answered."""

    since: float | None = None
    patient_until: float = 0
    probe_at: float = 0
    gap: float = 0
    after: int = 0
    failing: bool = False  # No call has been answered since the latest failure.
    rows: Sequence[Row] = ()

    def holds(self, now: float) -> bool:
        return self.since is not None and now < self.patient_until

    def has_lapsed(self, now: float) -> bool:
        return now > self.probe_at + max(self.gap, LAPSE)

    def has_outlasted_patience(self, asked_at: float, now: float) -> bool:
        return self.since is not None and not self.holds(now) and not self.has_lapsed(asked_at)


def follow(outage: Outage, report: Report) -> Outage:
    failed = [end for end in report.ends if end.kind == "failed"]
    if outage.since is not None and report.answered > outage.after:
        outage = Outage()
    if failed or report.has_answers:
        outage = outage._replace(failing=not report.has_answers)
    if outage.since is None:
        rows = _with_ends(outage.rows, report)
        if failed and (row := _row_of_an_outage(rows, failed[-1], report.answered)):
            return _begin(failed[-1], row.last, report.now.at)
        return outage._replace(rows=rows)
    for end in failed:
        if outage.has_lapsed(end.asked_at):
            outage = _begin(end, end.start.calls, report.now.at)
        elif end.probe or not outage.holds(report.now.at):
            outage = _put_off_probe(outage, end, report.now.at)
    return outage


def _with_ends(rows: Sequence[Row], report: Report) -> Sequence[Row]:
    """Rows go by the order of starts: errors often come back sooner than answers, and would look like a row."""
    if not report.ends:
        return rows if rows and rows[-1].last > report.answered - _RECENT else ()
    ended = ((end.start.calls, [end.item] if end.kind == "failed" else []) for end in report.ends)
    new = [Row(number, number, len(items), items) for number, items in ended]
    joined: list[Row] = []
    for row in sorted([*rows, *new]):
        if not joined or row.first > joined[-1].last + 1:
            joined.append(row)
        elif row.last > joined[-1].last:
            first, _, failures, items = joined[-1]
            joined[-1] = Row(first, row.last, failures + row.failures, sorted({*items, *row.items})[:_FEWEST_ITEMS])
    return tuple(row for row in joined[-_MOST_ROWS:] if row.last > report.answered - _RECENT)


def _row_of_an_outage(rows: Sequence[Row], latest: End, answered: int) -> Row | None:
    for row in reversed(rows):
        if row.last < answered:
            return None
        is_certain = latest.spent or (latest.general and (latest.retry_after or 0) > LONG_WAIT)
        if is_certain and row.first <= latest.start.calls <= row.last:
            return row
        if row.failures >= _SHORTEST_ROW and (latest.general or len(row.items) >= _FEWEST_ITEMS):
            before = [each for each in rows if row.first - _RECENT < each.first < row.first]
            share = sum(each.failures for each in before) / (row.first - before[0].first + 5) if before else 0
            if share**row.failures < _CHANCE or row.failures >= _LONGEST_ROW:
                return row
    return None


def _begin(end: End, after: int, now: float) -> Outage:
    return _put_off_probe(Outage(now, now + end.patience, after=after, failing=True), end, now)


def _put_off_probe(outage: Outage, end: End, now: float) -> Outage:
    """The provider may be back for a whole gap before anyone knows, so gaps are as short as their probes are cheap."""
    if end.general:  # It spends no retry.
        gap = max(outage.gap * 1.05, end.backoff / 10, _SHORTEST_FREE_GAP)
    else:
        gap = max(outage.gap * (1.1 if end.first_attempt else 2), end.backoff)
    gap = max(min(gap, _LONGEST_GAP * end.backoff), _SHORTEST_GAP)
    return outage._replace(gap=gap, probe_at=now + max(gap, end.retry_after or 0))
