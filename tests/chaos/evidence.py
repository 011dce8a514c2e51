"""All that a run leaves behind, and which fault, if any, accounts for each thing that was lost."""

import json
import math
from collections import defaultdict
from contextlib import closing
from dataclasses import make_dataclass
from datetime import datetime
from functools import cache, cached_property

import psycopg2

from tests.chaos import economy

MANAGER, ON_FINISH, ON_ITEM = -1, -2, -3
CUTTING = ("network", "backends", "server")
# The faults that keep a worker from renewing its lease. A drained worker cannot hand it back if Postgres is away.
SILENCING = {"kill_supervisor", "kill_pod", "stop_supervisor", "stop_pod", "stall", "term_supervisor"}


@cache
def row_type(names):
    """A class with slots, since a long run has millions of rows."""

    def reduce(row):
        return make_row, (names, [getattr(row, name) for name in names])

    return make_dataclass("Row", names, slots=True, namespace={"__reduce__": reduce})


def make_row(names, values):
    return row_type(names)(*values)


class Evidence:
    """Times are seconds on the wall clock, which the handlers, the faults and Postgres share."""

    def __init__(
        self,
        url,
        options,
        seconds,
        orders,
        faults,
        run_log,
        charges,
        samples,
        sweeps,
        worker_logs,
        postgres_log,
        seen_live,
        shop,
    ):
        self.options = options
        self.seconds = seconds
        self.orders = {order.task: order for order in orders}
        self.shared_ids = len(orders) - len(self.orders)
        self.faults = faults
        self.runs = run_log.runs
        self.doubled = run_log.doubled
        self.last_seen = run_log.last_seen
        self.charges = charges
        self.samples = samples
        self.sweeps = sweeps
        self.worker_logs = worker_logs
        self.postgres_log = postgres_log
        self.seen_live = seen_live
        with closing(psycopg2.connect(url)) as connection:
            cursor = connection.cursor()

            def rows(statement):
                cursor.execute(statement)
                make = row_type(tuple(column.name for column in cursor.description))
                return [make(*row) for row in cursor]

            self.economy = economy.summarise(rows, shop)
            # The other checks go by scripts, which those tasks have none of. This is never committed.
            cursor.execute(economy.FORGET)
            self.tasks = {row.id: row for row in rows("SELECT *, (spent ->> 'usd')::numeric AS usd FROM fanout.task")}
            self.items = rows(
                "SELECT task_id, position, key, data, state, result, error, attempts FROM fanout.item ORDER BY 1, 2"
            )
            self.messages = rows("SELECT task_id, position, state FROM fanout.queue")
            self.closing_events = rows(
                """SELECT task_id FROM fanout.event
                   WHERE kind = 'state' AND data ->> 'state' IN ('completed', 'failed', 'cancelled')"""
            )
            self.claims = {row.token: row for row in rows("SELECT * FROM chaos.claim ORDER BY at")}
            self.releases = {row.token: row for row in rows("SELECT * FROM chaos.release ORDER BY at")}
            self.item_changes = rows("SELECT * FROM chaos.item_change ORDER BY at")
            self.task_changes = rows("SELECT * FROM chaos.task_change ORDER BY at")
            self.reclaims = {row.xid: row for row in rows("SELECT * FROM chaos.reclaim")}
            self.turns = rows("SELECT * FROM chaos.turn ORDER BY at")
            self.holds = rows("SELECT * FROM chaos.hold")
            self.saved = rows("SELECT * FROM chaos.saved ORDER BY at")
            self.spending = rows("SELECT * FROM fanout.spending WHERE name = 'usd'")
            self.job_spending = rows("SELECT * FROM fanout.job_spending WHERE name = 'usd'")
            self.calls = rows("SELECT task_id, position, call FROM fanout.step WHERE call IS NOT NULL")
            self.outbox = rows("SELECT * FROM fanout.outbox")
            self.parked = rows("SELECT * FROM fanout.parked")
        self.forgotten_runs = self.runs.keys() - self.claims.keys() if options.failovers else set()
        self.runs = {token: run for token, run in self.runs.items() if token not in self.forgotten_runs}

    def order_of(self, task):
        """That of the task's root."""
        return self.orders[self.tasks[task].root_id or task]

    def group_of(self, task):
        """A task with no group is a group of its own, with its subtasks."""
        order = self.order_of(task)
        return order.group or order.task

    def edited(self, task, *steerings):
        """The positions that an edit of one of these kinds named."""
        order = self.orders.get(task)
        return order.edited if order and order.steering in steerings else frozenset()

    def refreshes_before(self, run):
        """How often its item had been refreshed when it was claimed."""
        return sum(change.xid in self._refreshing for change in self._taken_back_before(run))

    def round_of(self, run):
        """How often its item had lost its steps by then. They go when it succeeds, and when they are refreshed."""
        return sum(each.was == "succeeded" or each.xid in self._refreshing for each in self._taken_back_before(run))

    def _taken_back_before(self, run):
        return [change for change in self.taken_back[run.task, run.position] if change.at < self.claims[run.token].at]

    @cached_property
    def _refreshing(self):
        return {change.xid for change in self.item_changes if change.refreshed}

    @cached_property
    def taken_back(self):
        """The changes that took an item's outcome back, by (task, position)."""
        changes = (change for change in self.item_changes if change.was != "pending" and change.state == "pending")
        return grouped(changes, lambda change: (change.task, change.position))

    @cached_property
    def replaced(self):
        """The change that gave an item other data, by (task, position)."""
        return {(change.task, change.position): change for change in self.item_changes if change.replaced}

    def was_replaced(self, run):
        """Whether its claim was revoked because its item was given other data."""
        change, release = self.replaced.get((run.task, run.position)), self.releases.get(run.token)
        return bool(change and release and change.xid == release.xid)

    @cached_property
    def items_of(self):
        return grouped(self.items, lambda item: item.task_id)

    @cached_property
    def claims_under_caps(self):
        """By queue."""
        counted = (claim for claim in self.claims.values() if claim.position >= 0 and not claim.follows)
        return grouped(counted, lambda claim: claim.queue)

    @cached_property
    def faults_on(self):
        """By worker."""
        return grouped(self.faults, lambda fault: fault.worker)

    @cached_property
    def timed_out(self):
        """The claims that were settled as having timed out, by token."""
        return {
            claim.token: claim
            for change in self.item_changes
            if (change.error or "").startswith("TimeoutError") and (change.spent_retry or change.state == "failed")
            for claim in self.claims_of[change.task, change.position]
            if claim.token in self.releases and self.releases[claim.token].xid == change.xid
        }

    @cached_property
    def hung(self):
        """When a process was replaced because a run was long past its timeout, by its worker and pid."""
        return {
            (worker, entry["pid"]): datetime.fromisoformat(entry["timestamp"]).timestamp()
            for worker, text in self.worker_logs
            for entry in (json.loads(line) for line in text.splitlines() if '"process_hung"' in line)
        }

    @cached_property
    def claims_of(self):
        """The claims of each (task, position), in order."""
        return grouped(self.claims.values(), lambda claim: (claim.task, claim.position))

    @cached_property
    def changes_of(self):
        """Each task's changes, in order."""
        return grouped(self.task_changes, lambda change: change.task)

    @cached_property
    def pids(self):
        """The pid of each process that ran anything, by its id in the database."""
        return {self.claims[token].process: run.pid for token, run in self.runs.items() if token in self.claims}

    @cached_property
    def lost_runs(self):
        """The runs whose ending was never recorded, though they had not asked to be run again."""
        recorded = {change.run for change in (*self.item_changes, *self.task_changes)}
        recorded |= {item.data.get("listing") for item in self.items} | self.timed_out.keys()
        return [
            run
            for run in self.runs.values()
            if run.token not in recorded and run.ending != "put off" and not self._is_empty_listing(run)
        ]

    def _is_empty_listing(self, run):
        order = self.order_of(run.task)
        if run.position != MANAGER or self.tasks[run.task].params["count"]:
            return False
        until = order.edited_at if order.task == run.task and order.edited_at else math.inf
        return [run.token] == [claim.token for claim in self.claims_of[run.task, MANAGER] if claim.at < until][-1:]

    def end_of(self, run):
        """A run that was killed is known to have lasted until its process last wrote."""
        # A timeout can land while a run writes its last line.
        cut_short = self.releases[run.token].at if run.token in self.timed_out else math.inf
        return run.end or min(self.last_seen[run.worker, run.pid], cut_short)

    def reclaim_of(self, token):
        """The reclaiming of a lapsed worker that took this claim away, if one did."""
        return self.reclaims.get(self.releases[token].xid) if token in self.releases else None

    def cause_of_lapse(self, reclaim):
        """The fault that did most to silence the worker, if faults did so for half a lease since it last renewed."""
        renewed = reclaim.expired - self.options.lease
        faults = self.faults_on[reclaim.worker]
        silences = [
            (min(fault.ended, reclaim.at) - max(fault.began, renewed), number)
            for number, fault in enumerate(faults)
            if fault.kind in SILENCING
        ]
        if sum(max(seconds, 0) for seconds, _ in silences) < self.options.lease / 2:
            return None
        return faults[max(silences)[1]]

    def cause_of_loss(self, token):
        """The fault that took a claim from its process: by a lapsed lease, a kill, or a drain that ran out of grace."""
        if reclaim := self.reclaim_of(token):
            return self.cause_of_lapse(reclaim)
        if token not in self.claims or token not in self.releases:
            return None
        claim, released, run = self.claims[token], self.releases[token].at, self.runs.get(token)
        pid = self.pids.get(claim.process)
        for fault in self.faults_on[claim.worker]:
            if fault.pid not in (None, pid) or released < fault.began:
                continue
            if fault.kind == "kill_process":
                return fault
            if fault.kind == "stop_process" and min(fault.ended, released) - fault.began > self.options.lease:
                return fault
            hung = fault.began < self.hung.get((claim.worker, pid), 0) < fault.ended + self.options.lease
            if fault.kind in ("stop_process", "stop_pod") and fault.long and hung:
                return fault
            # A drain also hands back, at once, a run that is waiting for a limit or a manager between batches.
            interrupted = run is not None and run.ending == "interrupted"
            if fault.kind.startswith("term") and (interrupted or released - fault.began > self.options.grace):
                return fault
        return None

    def was_called_off(self, run):
        """Whether a cancel revoked this manager, a reopening this on_finish, or a halt or an edit this item."""
        if (release := self.releases.get(run.token)) is None:
            return False
        changes = [
            change for change in self.changes_of[run.task] if change.at <= release.at or change.xid == release.xid
        ]
        if run.position == ON_FINISH:
            return any(change.reopened and change.xid == release.xid for change in changes)
        if run.position == MANAGER:
            order = self.order_of(run.task)
            if order.steering == "list_again" and order.sent > 1 and release.at > order.edited_at:
                return True  # The second request replaces the listing, or makes one that finds nothing new.
            return any(change.state == "cancelling" and change.xid == release.xid for change in changes)
        if run.ending != "interrupted" or self.was_replaced(run):
            return self.was_replaced(run)
        states = self.states_during(run.task, run.token)
        if self.order_of(run.task).steering == "budget":
            states |= self.states_during(self.order_of(run.task).task, run.token)
        elif "map" not in self.items_of[run.task][run.position].data:
            states -= {"paused"}
        return bool(states & {"cancelling", "paused"})

    def states_during(self, task, token):
        """The states that a task had while this claim stood."""
        began, ended, changes = self.claims[token].at, self.releases[token].at, self.changes_of[task]
        before = [change.state for change in changes if change.at < began]
        return {*before[-1:], *(change.state for change in changes if began <= change.at <= ended)}

    def was_cut_off_twice(self, worker, stall):
        """Whether this logged stall is the database's, and came within a lease of two faults in its connections."""
        at = datetime.fromisoformat(stall["timestamp"]).timestamp()
        faults = [each for each in self.faults_on[worker] + self.faults_on[None] if each.target in CUTTING]
        recent = sum(each.began < at < each.ended + self.options.lease for each in faults)
        return stall["cause"] in ("database_error", "no_connection", "no_reply") and recent >= 2

    def died_four_times(self, task, position, error):
        """Whether this is the error for an item that keeps killing its process, and faults took four of its claims."""
        if "4 times, twice while it ran alone" not in (error or ""):
            return False
        causes = [self.cause_of_loss(claim.token) for claim in self.claims_of[task, position]]
        return sum(cause is not None for cause in causes) >= 4


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
