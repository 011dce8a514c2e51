"""What must hold after a chaos run. The checks of what is paid for are in paying.py."""

import json
import re
from bisect import bisect_left
from collections import Counter
from itertools import filterfalse

from tests.chaos import economy
from tests.chaos.checking import check
from tests.chaos.evidence import MANAGER, ON_FINISH, ON_ITEM, grouped
from tests.chaos.scripts import (
    CAPS,
    CONCURRENCY,
    GROUP_CAPS,
    PER_GROUP,
    PER_SECOND,
    RETRIES,
    SAVED,
    TIMED,
    TIMEOUT,
    scripts,
)
from tests.chaos.spans import by_group, claim_spans, excesses, inside, limit_spans, run_spans

# What Postgres says when it, or one of its connections, is ended on purpose.
# FAN02 is how it refuses a subtask to an item that may not go on.
EXPECTED_OF_POSTGRES = re.compile(
    r"FATAL: +(the database system is|terminating .* due to administrator command|connection to client lost)"
    r"|FATAL: +terminating connection due to idle-in-transaction timeout"  # Its client was stopped or stalled.
    r"|ERROR: +(canceling autovacuum task|FAN02)"
)
# If that happens while a connection is being opened, libpq prints the server's words before anything can catch them.
PRINTED_BY_LIBPQ = re.compile(
    r"(FATAL|WARNING): +terminating connection|DETAIL: +The postmaster has commanded|HINT: +In a moment you should"
)
SCRIPTED = re.compile(r"in run \d|^TimeoutError: timed out")
LOST_CONNECTION = re.compile(r"(Operational|Database|Interface)Error: \(psycopg2")


@check("the work ended, and nothing is left in the queue")
def work_ended(e):
    yield from e.seen_live
    yield from (f"left in the queue: {message}" for message in e.messages)
    yield from (f"task {t.id} is {t.state}" for t in e.tasks.values() if t.closed_at is None or t.finishing)
    yield from (f"still waits for a subtask: {row}" for row in e.parked)
    roots = {task.id for task in e.tasks.values() if task.parent_id is None}
    if e.shared_ids:
        yield f"{e.shared_ids} tasks were given the id of another"
    if strays := roots - e.orders.keys() if e.options.failovers else roots ^ e.orders.keys():
        yield f"tasks submitted and tasks stored differ in {strays}"


@check("the sweeper found nothing to repair or end")
def sweeper_is_idle(e):
    for sweep in e.sweeps:
        mended = [sweep.restored_messages, sweep.lost_items, sweep.recounted, sweep.closed]
        problems = [text for text in sweep.problems.values() if not re.match("the database did|cannot reach", text)]
        if any([*mended, sweep.force_closed, sweep.abandoned_on_finish, problems]):
            yield " ".join(sweep.lines())


@check("each task has exactly its items, from one listing, and those that were added")
def items_are_whole(e):
    for task in e.tasks.values():
        items = e.items_of[task.id]
        # A failover may forget an edit.
        more = task.params["more"] * (not e.options.failovers or len(items) > task.params["count"])
        expected = list(scripts(task.params, more)) if task.frozen else []
        for position in e.edited(task.id, "replace"):
            if not e.options.failovers or (task.id, position) in e.replaced:
                expected[position] |= {"edition": 2}
        stored = [(item.key, {k: v for k, v in item.data.items() if k != "listing"}) for item in items]
        if stored != [(str(position), script) for position, script in enumerate(expected)] or task.total != len(items):
            yield f"task {task.id} has {len(items)} items and a total of {task.total}, not its {len(expected)}"
        edited = e.edited(task.id, "add", "list_again", "replace")
        for part in grouped(items, lambda item, edited=edited: item.position in edited).values():
            if len(listings := {item.data.get("listing") for item in part}) > 1:
                yield f"task {task.id} mixes the listings {listings}"
        if task.group_name != e.order_of(task.id).group:
            yield f"task {task.id} is in the group {task.group_name}"


@check("an edit changed what it named, once, and said how much", needs_every_commit=True)
def edits_apply(e):
    ended = grouped((c for c in e.item_changes if c.state != "pending"), lambda c: (c.task, c.position))
    for order in e.orders.values():
        task, changed = order.task, len(order.edited)
        if order.steering in ("redo", "refresh"):
            changed = sum(len(e.taken_back[task, position]) for position in order.edited)
            for position in order.edited:
                # The stamp of an outcome comes a little before its commit.
                had_ended = any(change.at < order.edited_at - 2 * e.options.lease for change in ended[task, position])
                due = order.changed is not None and (had_ended or order.steering == "refresh")
                if not due <= (times := len(e.taken_back[task, position])) <= order.sent:
                    yield f"item {task, position} was redone {times} times, with {order.sent} sent"
        if order.sent == 1 and order.changed not in (None, changed):
            yield f"the {order.steering} of task {task} changed {changed} items, and said {order.changed}"
    for item in e.items:
        if item.state == "succeeded" and item.result.get("edition") != item.data.get("edition"):
            yield f"item {item.task_id, item.position} has the result {item.result} for the data {item.data}"


@check("every item has one outcome, the one that its script leads to")
def one_outcome(e):
    reopenings = {change.xid for change in e.task_changes if change.reopened}
    outcomes = Counter()
    for change in e.item_changes:
        if change.was == "pending":
            outcomes[change.task, change.position] += change.state != "pending"
        elif change.state == "pending" and (
            change.position in e.edited(change.task, "redo", "refresh", "replace")
            or (change.was != "succeeded" and change.xid in reopenings and not e.order_of(change.task).edited_at)
        ):
            outcomes[change.task, change.position] -= 1
        else:
            yield f"an outcome was overwritten: {change}"
    # Outages, timeouts and malformed answers spend retries that no script asked for.
    mishaps = Counter((run.task, run.position) for run in e.runs.values() if run.ending == "outage")
    mishaps.update((claim.task, claim.position) for claim in e.timed_out.values())
    mishaps.update(charge.asked[:2] for charge in e.charges if charge.number is None)
    for item in e.items:
        where, errors = (item.task_id, item.position), item.data.get("errors", 0)
        fails = "permanent" in item.data or errors > RETRIES
        fewest, most = (min(each, RETRIES) + 1 for each in (errors, errors + mishaps[where]))
        if outcomes[where] != 1:
            yield f"item {where} has {outcomes[where]} outcomes"
        elif item.state == "cancelled":
            if e.tasks[item.task_id].state == "completed":
                yield f"item {where} is cancelled in a task that completed"
        elif item.state == "failed" and e.died_four_times(*where, item.error):
            continue
        elif item.state == "failed" and item.error.startswith(("OutageError", "TimeoutError")):
            if not item.attempts == most == RETRIES + 1:
                yield f"item {where} failed after {item.attempts} attempts and {mishaps[where]} mishaps: {item.error}"
        elif item.state != ("failed" if fails else "succeeded") or (fails and "in run" not in item.error):
            yield f"item {where} with the script {item.data} is {item.state}: {item.error}"
        elif not fewest <= item.attempts <= most:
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
        endings = ["returned"] if is_result else ["transient", "permanent", "outage"]
        if run is None or (run.task, run.position) != (change.task, position) or run.ending not in endings:
            yield f"no run ended like this: {change}"
        elif release is None or release.xid != change.xid:
            yield f"the late outcome of {run} was stored, after its claim had been taken away"


@check("each economy call was paid for once, at half price, and nothing is left of it", needs_every_commit=True)
def economy_pays_once(e):
    return economy.violations(e.economy)


@check("the user's table has each outcome once, in order, and had it before on_finish")
def outcomes_are_saved(e):
    def by_item(rows):
        return grouped(rows, lambda row: (row.task, row.position))

    saved = by_item(e.saved)
    ended = by_item(c for c in e.item_changes if c.state != "pending" and e.tasks[c.task].job in SAVED)
    given_up = {
        (row.task_id, row.position) for row in e.outbox if e.died_four_times(row.task_id, ON_ITEM, row.hook_error)
    }
    for where in (saved.keys() | ended.keys()) - given_up:
        outcomes = [(change.state, change.run if change.state == "succeeded" else None) for change in ended[where]]
        if where in e.replaced and len(saved[where]) < len(outcomes):
            outcomes = outcomes[-1:]  # on_item is spared an outcome for data that the item no longer has.
        if (rows := [(row.state, row.run) for row in saved[where]]) != outcomes:
            yield f"item {where} had the outcomes {outcomes}, and on_item wrote {rows}"
        elif (result := e.tasks[where[0]].result) and saved[where][-1].at > e.claims[result["run"]].at:
            yield f"on_item wrote item {where} after on_finish had begun"


@check("a parent has one subtask, and went on only once that had ended")
def parents_wait(e):
    subtasks = (task for task in e.tasks.values() if task.parent_id)
    made_by = grouped(subtasks, lambda task: (task.parent_id, task.ancestor_positions[-1]))
    for item in e.items:
        if "map" not in item.data:
            continue
        where, succeeded = (item.task_id, item.position), item.state == "succeeded"
        if not succeeded <= len(made_by[where]) <= 1:
            yield f"item {where} is {item.state}, with {len(made_by[where])} subtasks"
        elif succeeded:
            [task], run = made_by[where], e.runs[item.result["run"]]
            counts = [task.succeeded, task.failed, task.cancelled]
            if item.result.get("counts", counts) != counts or any(c.at > run.end for c in e.changes_of[task.id]):
                yield f"{run} went on with {item.result} before its subtask {task.id} had ended with {counts}"
            if task.state == "cancelled" and "cancelling" not in e.states_during(run.task, run.token):
                yield f"{run} was given its subtask {task.id} cancelled, while its own task ran"


@check("counters equal rows, at every sample")
def counters_equal_rows(e):
    yield from (f"counters and rows: {row}" for sample in e.samples for row in sample)


@check("each task closed once for each opening, and on_finish saw its last close")
def closed_once(e):
    announced = Counter(event.task_id for event in e.closing_events)
    for task in e.tasks.values():
        order, changes = e.order_of(task.id), e.changes_of[task.id]
        story = "".join("C" * c.closed + "R" * c.reopened + "F" * bool(c.run) for c in changes)
        if not re.fullmatch("(CF?R)*CF?", story) or story.count("R") > order.sent:
            yield f"task {task.id} went {story} (Closed, Finished, Reopened) with {order.sent} retries or edits sent"
        if announced[task.id] != story.count("C"):
            yield f"task {task.id} closed {story.count('C')} times and announced it {announced[task.id]} times"
        counts = [task.succeeded, task.failed, task.cancelled]
        finished = task.job in TIMED or (task.result or {}).get("counts") == counts
        if not finished and not e.died_four_times(task.id, ON_FINISH, task.finish_error):
            yield f"task {task.id} ended with {counts}, but on_finish gave {task.result}: {task.finish_error}"
        allowed = {"failed"} if order.steering == "max_failed" and task.failed else {"completed"}
        allowed |= (
            {"cancelled"}
            if order.steering == "cancel" or (e.options.failovers and order.steering == "cancel_retry")
            else set()
        )
        if task.parent_id:
            # `parents_wait` judges the subtask of an item that succeeded.
            stopped = order.steering in ("cancel", "cancel_retry", "max_failed")
            orphaned = any(
                e.items_of[above][position].state == "failed"
                for above, position in zip(task.ancestors, task.ancestor_positions, strict=True)
            )
            allowed = {"completed", "cancelled"} if stopped or orphaned else {"completed"}
        if task.state not in allowed and not e.died_four_times(task.id, MANAGER, task.error):
            yield f"task {task.id}, steered by {order.steering}, is {task.state}: {task.error}"


@check("no retry was spent on a death, and no run timed out early")
def retries_need_errors(e):
    spent = {change.run: change for change in e.item_changes if change.spent_retry}
    spent |= {release.token: release for release in e.releases.values() if release.spent_retry}
    for token, row in spent.items():
        if token is None or token in e.timed_out:
            continue  # A timeout's error names no run, but its claim's release is here too.
        if token not in e.runs or e.runs[token].ending not in ("transient", "outage"):
            yield f"a retry was spent with no transient error: {row}"
    for token, claim in e.timed_out.items():
        if claim.queue not in TIMED or e.releases[token].at - claim.at < TIMEOUT:
            yield f"timed out early: {claim}"


@check("nothing was claimed after a pause or cancel had returned", needs_every_commit=True)
def halts_hold(e):
    for claim in e.claims.values():
        if claim.position >= 0 and any(start < claim.at < end for start, end in e.order_of(claim.task).halts):
            yield f"claimed while halted: {claim}"


@check("no cap was passed, a queue's or a group's", needs_every_commit=True)
def caps_hold(e):
    for queue, cap in CAPS.items():
        if cap is not None:
            yield from _under_cap(e, e.claims_under_caps[queue], cap, queue)
    for queue, cap in GROUP_CAPS.items():
        for group, claims in by_group(e, e.claims_under_caps[queue]).items():
            yield from _under_cap(e, claims, cap, f"{queue} for the group {group}")


def _under_cap(e, claims, cap, name):
    yield from excesses(claim_spans(e, claims), cap, f"claims on {name}")
    yield from excesses(run_spans(e, claims), cap, f"handlers on {name}")


@check("no limit was passed", needs_every_commit=True)
def limits_hold(e):
    for name, concurrency in CONCURRENCY.items():
        yield from excesses(limit_spans(e, inside(e, name)), concurrency, f"handlers inside {name}")
    for name, concurrency in PER_GROUP.items():
        for group, runs in by_group(e, inside(e, name)).items():
            yield from excesses(limit_spans(e, runs), concurrency, f"handlers of the group {group} inside {name}")
    for name, rate in PER_SECOND.items():
        turns = [turn.at for turn in e.turns if turn.limit_name == name]
        yield from excesses([(at, at + 1) for at in turns], rate, f"turns of {name} within a second")
        # A handler may be late for its turn, on a busy machine or under SIGSTOP, but each needs one of its own.
        for run in sorted(inside(e, name), key=lambda run: run.entered):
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


@check("a fault explains every repeated run and every lapsed lease", needs_every_commit=True)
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
            scripted = entry["event"] in ("item_retrying", "item_failed") and SCRIPTED.search(entry["error"])
            cut_off = entry["event"] == "on_item_failed" and LOST_CONNECTION.match(entry["error"])
            cut_off = cut_off or (entry["event"] == "worker_stalled" and e.was_cut_off_twice(worker, entry))
            expected = scripted or cut_off or (entry["event"] == "process_died" and entry["pid"] in killed)
            if not expected and ("exception" in entry or entry["level"] in ("error", "critical")):
                yield f"worker {worker}: {line}"
