"""What a chaos run did and what it cost, as Markdown."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from statistics import median

from tests.chaos.evidence import grouped
from tests.chaos.scripts import CAPS, CONCURRENCY, GROUP_CAPS, PER_SECOND
from tests.chaos.spans import by_group, inside, levels, limit_spans, run_spans

SHOWN = 5  # Violations of each check.


def report(e, violations):
    return "\n\n".join("\n".join(part) for part in (_summary(e), _fault_table(e), _findings(violations)))


def peaks(e):
    """The most handlers seen at once under each cap and limit, with how many it allows."""
    spans = {name: (run_spans(e, e.claims_under_caps[name]), cap) for name, cap in CAPS.items() if cap}
    for name, rate in PER_SECOND.items():
        entries = [run.entered for run in e.runs.values() if run.limit == name]
        spans[f"{name} (in any second)"] = ([(at, at + 1) for at in entries], rate)
    spans |= {name: (limit_spans(e, inside(e, name)), most) for name, most in CONCURRENCY.items()}
    found = {name: (_peak(each), most) for name, (each, most) in spans.items()}
    for name, cap in GROUP_CAPS.items():
        groups = by_group(e, e.claims_under_caps[name]).values()
        found[f"{name} (in any group)"] = (max((_peak(run_spans(e, claims)) for claims in groups), default=0), cap)
    return found


def _peak(spans):
    return max(levels(spans), default=[0])[0]


def late_runs(e):
    """The runs that ended after their worker had been reclaimed."""
    return [run for run in e.runs.values() if run.end and (reclaim := e.reclaim_of(run.token)) and run.end > reclaim.at]


def _summary(e):
    options, states = e.options, Counter(item.state for item in e.items)
    changes = Counter("reopened" if change.reopened else change.state for change in e.task_changes)
    landed = [fault for fault in e.faults if fault.landed]
    passing = [fault for fault in e.faults if fault.ended < math.inf]
    overlapping = sum(any(other.began < fault.began < other.ended for other in passing) for fault in landed)
    four_deaths = sum(e.died_four_times(c.task, c.position, c.error) for c in e.item_changes if c.state == "failed")
    yield f"Seed {options.seed}, lease {options.lease:g} s, grace {options.grace:g} s: {e.seconds:.0f} s."
    yield f"- {len(e.items):,} items in {len(e.tasks):,} tasks: " + ", ".join(
        f"{n:,} {s}" for s, n in states.most_common()
    )
    yield f"- {changes['paused']} pauses, {changes['cancelling']} cancels, {changes['reopened']} reopenings"
    edits = grouped((order for order in e.orders.values() if order.edited_at), lambda order: order.steering)
    yield "- edits: " + ", ".join(
        f"{len(orders)} {name} of {sum(len(order.edited) for order in orders):,} items"
        for name, orders in edits.items()
    )
    yield f"- {len(landed)} faults landed on running work, {overlapping} of them during another"
    yield f"- {len(e.faults) - len(landed)} more missed, and were dealt again"
    yield f"- {len(e.runs):,} runs, of which faults cost {sum(bool(e.cause_of_loss(r.token)) for r in e.lost_runs):,}"
    yield f"- {len(e.reclaims)} lapsed leases, and {len(late_runs(e))} runs that ended after theirs was reclaimed"
    if options.failovers:
        forgotten = len(e.orders.keys() - e.tasks.keys())
        yield f"- failovers forgot {forgotten} tasks and the claims of {len(e.forgotten_runs):,} runs"
    alone = len({(claim.task, claim.position) for claim in e.claims.values() if claim.alone})
    yield f"- {alone} items ran alone for being in flight at two deaths, and {four_deaths} failed at four"
    yield f"- {sum(bool(run.limit) for run in e.runs.values()):,} entries into a limit"
    yield "- most at once: " + ", ".join(f"{name} {seen} of {most}" for name, (seen, most) in peaks(e).items())
    outages = sum(run.ending == "outage" for run in e.runs.values())
    yield f"- {len(e.timed_out):,} timeouts, and {outages:,} outage errors, which held the limit {len(e.holds)} times"
    subtasks = sum(task.parent_id is not None for task in e.tasks.values())
    followers = sum(claim.follows for claim in e.claims.values())
    yield f"- {subtasks:,} subtasks, {followers:,} items that joined a batch, and {len(e.saved):,} rows from on_item"
    paid, recorded = [run for run in e.runs.values() if run.paid], {row.token for row in e.spending}
    unwritten = sum(run.token not in recorded for run in paid)
    yield f"- {len(paid):,} runs spent, of which {unwritten} died before their process had written that"
    cached = [run.cached != run.token for run in e.runs.values() if run.cached]
    yield f"- {len(cached):,} cached steps, of which {sum(cached):,} used another run's value"
    replayed = sum(len(run.answers) for run in e.runs.values()) - len({n for r in e.runs.values() for n in r.answers})
    bad = sum(charge.number is None for charge in e.charges)
    yield f"- {len(e.charges):,} answers billed, {bad} of them malformed, and {len(e.calls):,} on record"
    yield f"- {replayed:,} answers replayed"
    tasks, calls = len(e.economy["tasks"]), e.economy["paid"].total()
    yield f"- {tasks:,} more tasks had economy, with {calls:,} calls in {e.economy['batches']:,} batches"
    yield f"- {len(e.samples)} samples of counters against rows, and {len(e.sweeps)} sweeps"


def _fault_table(e):
    repeats, requeued = Counter(), {}
    for run in e.lost_runs:
        if cause := e.cause_of_loss(run.token):
            repeats[cause.name] += 1
            requeued[id(cause)] = max(requeued.get(id(cause), 0), e.releases[run.token].at - cause.began)
    yield "| Fault | Landed | Repeated runs | Back in the queue, s | Claiming again, s |"
    yield "|---|--:|--:|--:|--:|"
    times = _claim_times(e)
    for name, faults in sorted(grouped(e.faults, lambda fault: fault.name).items()):
        landed = [fault for fault in faults if fault.landed]
        back = [requeued[id(fault)] for fault in faults if id(fault) in requeued]
        again = [wait for fault in landed for wait in _wait_for_claim(times[fault.worker, fault.pid], fault.ended)]
        yield f"| `{name}` | {len(landed)} | {repeats[name]} | {_spread(back)} | {_spread(again)} |"
    yield "\nTimes are the median and, in brackets, the longest."


def _claim_times(e):
    """When claims were made: by anyone, by each worker, and by each process."""
    times = defaultdict(list)
    for claim in e.claims.values():
        for victim in {(None, None), (claim.worker, None), (claim.worker, e.pids.get(claim.process))}:
            times[victim].append(claim.at)
    return times


def _wait_for_claim(times, since):
    first = bisect_left(times, since)
    return [at - since for at in times[first : first + 1]]


def _spread(seconds):
    return f"{median(seconds):.2f} ({max(seconds):.2f})" if seconds else ""


def _findings(violations):
    for claim, found in violations.items():
        yield f"FAILED {claim}: {len(found):,} violations" if found else f"ok     {claim}"
        yield from (f"         {line[:1500]}" for line in found[:SHOWN])
