"""What must hold after a chaos run. Each check yields a line for each violation."""

import json
import math
import re
from bisect import bisect_left
from collections import Counter
from itertools import filterfalse

from tests.chaos.app import CAPS, CONCURRENCY, PER_SECOND, RETRIES, scripts
from tests.chaos.evidence import MANAGER, ON_FINISH, grouped

# What Postgres says when it, or one of its connections, is ended on purpose.
EXPECTED_OF_POSTGRES = re.compile(
    r"FATAL: +(the database system is|terminating .* due to administrator command|connection to client lost)"
    r"|ERROR: +canceling autovacuum task"
)
# If that happens while a connection is being opened, libpq prints the server's words before anything can catch them.
PRINTED_BY_LIBPQ = re.compile(
    r"(FATAL|WARNING): +terminating connection|DETAIL: +The postmaster has commanded|HINT: +In a moment you should"
)
CHECKS = {}


def check(claim):
    def register(function):
        CHECKS[claim] = function
        return function

    return register


def violations(evidence):
    """The violations of each check, by what it claims."""
    return {claim: list(function(evidence)) for claim, function in CHECKS.items()}


@check("the work ended, and nothing is left in the queue")
def work_ended(e):
    yield from e.seen_live
    yield from (f"left in the queue: {message}" for message in e.messages)
    yield from (f"task {t.id} is {t.state}" for t in e.tasks.values() if t.closed_at is None or t.finishing)
    if e.tasks.keys() != e.orders.keys():
        yield f"tasks submitted and tasks stored differ in {e.tasks.keys() ^ e.orders.keys()}"


@check("each task has exactly its items, from one listing")
def items_are_whole(e):
    items_of = grouped(e.items, lambda item: item.task_id)
    for task in e.tasks.values():
        items = items_of[task.id]
        expected = list(scripts(task.params)) if task.frozen else []
        stored = [(item.key, {k: v for k, v in item.data.items() if k != "listing"}) for item in items]
        if stored != [(str(position), script) for position, script in enumerate(expected)] or task.total != len(items):
            yield f"task {task.id} has {len(items)} items and a total of {task.total}, not its {len(expected)}"
        if len(listings := {item.data.get("listing") for item in items}) > 1:
            yield f"task {task.id} mixes the listings {listings}"


@check("every item has one outcome, the one that its script leads to")
def one_outcome(e):
    reopenings = {change.xid for change in e.task_changes if change.reopened}
    outcomes = Counter()
    for change in e.item_changes:
        if change.was == "pending":
            outcomes[change.task, change.position] += change.state != "pending"
        elif change.was != "succeeded" and change.state == "pending" and change.xid in reopenings:
            outcomes[change.task, change.position] -= 1
        else:
            yield f"an outcome was overwritten: {change}"
    for item in e.items:
        where = (item.task_id, item.position)
        fails = "permanent" in item.data or item.data.get("errors", 0) > RETRIES
        if outcomes[where] != 1:
            yield f"item {where} has {outcomes[where]} outcomes"
        elif item.state == "cancelled":
            if e.tasks[item.task_id].state == "completed":
                yield f"item {where} is cancelled in a task that completed"
        elif item.state == "failed" and e.died_four_times(*where, item.error):
            continue
        elif item.state != ("failed" if fails else "succeeded") or (fails and "in run" not in item.error):
            yield f"item {where} with the script {item.data} is {item.state}: {item.error}"
        elif item.attempts != min(item.data.get("errors", 0), RETRIES) + 1:
            yield f"item {where} with the script {item.data} took {item.attempts} attempts"


@check("what is stored comes from a real run that still held its claim")
def only_owners_write(e):
    stored = {change.run for change in e.item_changes}
    for item in e.items:
        if item.state == "succeeded" and item.result["run"] not in stored:
            yield f"item {item.task_id, item.position} has a result that was never written"
    writes = [(change, change.position, change.state == "succeeded") for change in e.item_changes if change.run]
    writes += [(change, ON_FINISH, True) for change in e.task_changes if change.run]
    for change, position, is_result in writes:
        run, release = e.runs.get(change.run), e.releases.get(change.run)
        endings = ["returned"] if is_result else ["transient", "permanent"]
        if run is None or (run.task, run.position) != (change.task, position) or run.ending not in endings:
            yield f"no run ended like this: {change}"
        elif release is None or release.xid != change.xid:
            yield f"the late outcome of {run} was stored, after its claim had been taken away"
    items = grouped((run for run in e.runs.values() if run.step), lambda run: (run.task, run.position))
    for where, runs in items.items():
        if len(values := {run.step for run in runs}) > 1:
            yield f"the step of item {where} gave the values {values}"


@check("counters equal rows, at every sample")
def counters_equal_rows(e):
    yield from (f"counters and rows: {row}" for sample in e.samples for row in sample)


@check("each task closed once for each opening, and on_finish saw its last close")
def closed_once(e):
    announced = Counter(event.task_id for event in e.closing_events)
    for task in e.tasks.values():
        order, changes = e.orders[task.id], e.changes_of[task.id]
        story = "".join("C" * c.closed + "R" * c.reopened + "F" * bool(c.run) for c in changes)
        if not re.fullmatch("(CF?R)*CF?", story) or story.count("R") > order.retries_sent:
            yield f"task {task.id} went {story} (Closed, Finished, Reopened) with {order.retries_sent} retries sent"
        if announced[task.id] != story.count("C"):
            yield f"task {task.id} closed {story.count('C')} times and announced it {announced[task.id]} times"
        counts = [task.succeeded, task.failed, task.cancelled]
        if (task.result or {}).get("counts") != counts and not e.died_four_times(task.id, ON_FINISH, task.finish_error):
            yield f"task {task.id} ended with {counts}, but on_finish gave {task.result}: {task.finish_error}"
        allowed = {"failed"} if order.steering == "max_failed" and task.failed else {"completed"}
        allowed |= {"cancelled"} if order.steering == "cancel" else set()
        if task.state not in allowed and not e.died_four_times(task.id, MANAGER, task.error):
            yield f"task {task.id}, steered by {order.steering}, is {task.state}: {task.error}"


@check("no retry was spent on a death")
def retries_need_errors(e):
    spent = {change.run: change for change in e.item_changes if change.spent_retry}
    spent |= {release.token: release for release in e.releases.values() if release.spent_retry}
    for token, row in spent.items():
        if token not in e.runs or e.runs[token].ending != "transient":
            yield f"a retry was spent with no transient error: {row}"


@check("nothing was claimed after a pause or cancel had returned")
def halts_hold(e):
    for claim in e.claims.values():
        if claim.position >= 0 and any(start < claim.at < end for start, end in e.orders[claim.task].halts):
            yield f"claimed while halted: {claim}"


@check("no cap was passed")
def caps_hold(e):
    for queue, cap in CAPS.items():
        if cap is not None:
            yield from excesses(claim_spans(e, queue), cap, f"claims on {queue}")
            yield from excesses(run_spans(e, queue), cap, f"handlers on {queue}")


@check("no limit was passed")
def limits_hold(e):
    for name, concurrency in CONCURRENCY.items():
        yield from excesses(limit_spans(e, name), concurrency, f"handlers inside {name}")
    for name, rate in PER_SECOND.items():
        turns = [turn.at for turn in e.turns if turn.limit_name == name]
        yield from excesses([(at, at + 1) for at in turns], rate, f"turns of {name} within a second")
        # A handler may be late for its turn, on a busy machine or under SIGSTOP, but each needs one of its own.
        for run in sorted((run for run in e.runs.values() if run.limit == name), key=lambda run: run.entered):
            first = bisect_left(turns, run.asked)
            if first < len(turns) and turns[first] <= run.entered:
                del turns[first]
            else:
                yield f"{run} entered {name} with no turn"


@check("every run had a claim of its own, and none began after its lease had lapsed")
def runs_need_claims(e):
    yield from (f"{run} was run twice under one claim" for run in e.doubled)
    for run in e.runs.values():
        if run.token not in e.claims:
            yield f"{run} has no claim"
        elif (reclaim := e.reclaim_of(run.token)) and run.admitted > reclaim.expired:
            yield f"{run} began {run.admitted - reclaim.expired:.3f} s after its lease had lapsed"
        elif run.token in e.releases and run.admitted > e.releases[run.token].at and not e.was_called_off(run):
            yield f"{run} began after its claim had been released"


@check("a fault explains every repeated run and every lapsed lease")
def losses_need_faults(e):
    for run in e.lost_runs:
        if not e.cause_of_loss(run.token) and not e.was_called_off(run):
            yield f"{run} ended as {run.ending!r} and was not recorded: {e.releases.get(run.token)}"
    yield from (f"a healthy worker lapsed: {each}" for each in e.reclaims.values() if not e.cause_of_lapse(each))


@check("Postgres logged no deadlock and no unexpected error")
def postgres_is_quiet(e):
    for line in e.postgres_log.splitlines():
        if re.search(r"\b(ERROR|FATAL|PANIC):|deadlock", line) and not EXPECTED_OF_POSTGRES.search(line):
            yield line


@check("no worker logged an error or traceback of its own")
def workers_are_quiet(e):
    killed = {fault.pid for fault in e.faults if fault.kind == "kill_process"}
    for worker, text in e.worker_logs:
        for line in filterfalse(PRINTED_BY_LIBPQ.match, text.splitlines()):
            entry = json.loads(line) if line.startswith("{") else {"level": "error", "event": None}
            scripted = entry["event"] in ("item_retrying", "item_failed") and "in run" in entry["error"]
            expected = scripted or (entry["event"] == "process_died" and entry["pid"] in killed)
            if not expected and ("exception" in entry or entry["level"] in ("error", "critical")):
                yield f"worker {worker}: {line}"


def claim_spans(e, queue):
    """A claim is stamped after its room was counted and a release before it commits, so these never overstate."""
    return [
        (claim.at, e.releases[token].at if token in e.releases else math.inf)
        for token, claim in e.claims.items()
        if claim.queue == queue and claim.position >= 0
    ]


def run_spans(e, queue):
    runs = [run for run in e.runs.values() if run.position >= 0 and e.tasks[run.task].queue == queue]
    return [(run.start, min(e.end_of(run), exempt_from(e, run))) for run in runs]


def limit_spans(e, name):
    runs = [run for run in e.runs.values() if run.limit == name]
    return [(run.entered, min(run.left or e.end_of(run), exempt_from(e, run))) for run in runs]


def exempt_from(e, run):
    """The one exception: a run stops counting at the moment when its own lapsed worker is reclaimed."""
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
