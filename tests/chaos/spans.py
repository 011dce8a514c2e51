"""When claims, handlers and calls were under way, and how many at once. A batch counts as its leader."""

import math

from tests.chaos.evidence import grouped


def claim_spans(e, claims):
    """A claim is stamped after its room was counted and a release before it commits, so these never overstate."""
    return [(claim.at, e.releases[claim.token].at if claim.token in e.releases else math.inf) for claim in claims]


def run_spans(e, claims):
    runs = [e.runs[claim.token] for claim in claims if claim.token in e.runs]
    return [(run.start, min(e.end_of(run), exempt_from(e, run))) for run in runs]


def limit_spans(e, runs):
    return [(run.entered, min(run.left or e.end_of(run), exempt_from(e, run))) for run in runs]


def inside(e, limit):
    return [run for run in e.runs.values() if run.limit == limit]


def by_group(e, rows):
    return grouped(rows, lambda row: e.group_of(row.task))


def exempt_from(e, run):
    """A run stops counting at the moment when its own lapsed worker is reclaimed, or its item's data is replaced."""
    if e.was_replaced(run):
        return e.releases[run.token].at
    reclaim = e.reclaim_of(run.token)
    return reclaim.at if reclaim else math.inf


def levels(spans):
    """How many spans are open as each one starts, with that time."""
    level = 0
    for at, step in sorted(edge for start, end in spans if start < end for edge in ((start, 1), (end, -1))):
        level += step
        if step > 0:
            yield level, at


def excesses(spans, most, what):
    return (f"{level} {what} at {at:.3f}, where {most} are allowed" for level, at in levels(spans) if level > most)
