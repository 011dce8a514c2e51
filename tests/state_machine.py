"""The rules that drive the store and its model side by side, and what must hold after each."""

from collections import Counter
from dataclasses import replace

from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
)

from fanout_core.model.states import Outcome
from fanout_core.store.connection import arrays
from fanout_core.store.operation import workers
from fanout_core.store.run import claims, managing
from fanout_core.store.run.claims import ClaimRequest, Owner, Settlement
from fanout_core.store.task import editing, tasks
from fanout_core.upkeep import sweep
from tests import state_model as model
from tests.state_model import MANAGER, ON_FINISH

CAP = 3
WORKER_OF = {1: 1, 2: 1, 3: 2}  # Three processes in two workers.
ACTORS = claims.Actors(["bare.manager", "summed.manager", "summed.on_finish"], ["bare.child", "summed.child"])

processes = st.sampled_from(list(WORKER_OF))
picks = st.integers(0, 11)
any_outcome = st.sampled_from([Outcome.SUCCEEDED] * 4 + [Outcome.FAILED, Outcome.DIED, *Outcome])
submissions = st.tuples(st.sampled_from([5, None, 2, 7, 1, 0]), st.sampled_from([None, 0, 1]), st.booleans())

# So few die together here that each count of deaths leaves one crowd.
STORED = """
    SELECT id, state, total, succeeded, failed, cancelled, finishing, finish_error IS NOT NULL,
        ARRAY(SELECT json_build_array(state, retries, result) FROM fanout.item WHERE task_id = t.id ORDER BY position),
        ARRAY(SELECT json_build_array(position, owner, token, array_position(ARRAY[NULL, 32, 1, 0], crowd) - 1)
              FROM fanout.queue WHERE task_id = t.id ORDER BY position),
        ARRAY(SELECT data ->> 'state' FROM fanout.event
              WHERE task_id = t.id AND kind = 'state' AND data ->> 'state' IN ('completed', 'failed', 'cancelled')
              ORDER BY number)
    FROM fanout.task t ORDER BY id"""

A_DAY_PASSES = """
    UPDATE fanout.task SET progress_at = progress_at - '1 day'::interval, waited_at = '-infinity';
    UPDATE fanout.queue SET mtime = mtime - '1 day'::interval, claimed_at = claimed_at - '1 day'::interval,
        due_at = CASE WHEN due_at < now() THEN due_at - '1 day'::interval ELSE due_at END;
    UPDATE fanout.clock SET moved_at = moved_at - '1 day'::interval;
    UPDATE fanout.worker SET started_at = started_at - '1 day'::interval"""


def pick(choices, number):
    return choices[number % len(choices)]


class Store(RuleBasedStateMachine):
    """`runs` are the claims that nobody has tried to settle yet, and `history` is all there ever were.

    No rule has a precondition: the store breaks ties of rank as it likes, and Hypothesis's draws must not follow that.
    """

    def __init__(self, app, seen):
        super().__init__()
        self.app, self.db, self.seen = app, app.backend.db, seen
        self.tasks, self.epochs, self.runs, self.history = {}, Counter(), [], []
        tables = ("task", "item", "event", "failed_run", "queue", "clock", "worker")
        self.db.rows("".join(f"DELETE FROM fanout.{table};" for table in tables))
        for worker in set(WORKER_OF.values()):
            self.start_worker(worker)

    def start_worker(self, worker):
        workers.register(self.db, worker, replace(self.app.broker.worker_info(["main"], 2, 8), lease=3600))
        for process in WORKER_OF:
            if WORKER_OF[process] == worker:
                self.attach(process, keep=0)

    def owner(self, process):
        return Owner(WORKER_OF[process], process, self.epochs[process])

    def messages(self):
        return {(id, at): message for id, task in self.tasks.items() for at, message in task.messages.items()}

    def managers(self):
        return [run for run in self.runs if run.position == MANAGER]

    def apply(self, endings):
        """Within a set, the store takes children's successes last, and the rest by token."""
        for id, at, token, outcome, delay in sorted(endings, key=lambda o: (o[3] == "succeeded" and o[1] >= 0, o[2])):
            self.seen[outcome if self.tasks[id].holds(at, token) else "stale"] += 1
            self.tasks[id].settle(at, token, outcome, delayed=bool(delay))
        for id in {ending[0] for ending in endings}:
            self.tasks[id].advance()

    def release(self, owners, outcome, keep=()):
        held = [(*key, message.token) for key, message in self.messages().items() if message.owner in owners]
        self.apply([(*claim, outcome, None) for claim in held if claim[2] not in keep])
        return len(held)

    def record(self, endings):
        outcomes = [
            run._replace(
                outcome=outcome,
                payload=str(run.token),
                delay=3600 * wait if outcome in (Outcome.RETRY, Outcome.DEFERRED) else None,
            )
            for run, outcome, wait in endings
        ]
        claims.settle(self.db, outcomes)
        self.apply([(each.task_id, each.position, each.token, each.outcome, each.delay) for each in outcomes])

    @initialize(first=submissions, second=submissions, endings=st.permutations(list(Outcome)))
    def begin(self, first, second, endings):
        self.submit(first)
        self.submit(second)
        self.settle([(0, outcome, False) for outcome in endings[-3:]], then=1)

    @rule(submission=submissions)
    def submit(self, submission):
        if sum(not task.closed for task in self.tasks.values()) >= 3:
            return
        size, max_failed, has_finish = submission
        job = "summed" if has_finish else "bare"
        task = self.app.submit(job, None if size is None else range(size), max_failed=max_failed)
        items = [model.Item() for _ in range(size or 0)]
        self.tasks[int(task.id)] = modelled = model.Task(items, size is not None, max_failed, has_finish)
        if 0 < len(items) <= model.BATCH:
            del modelled.messages[MANAGER]
            modelled.dispatch()

    @rule(process=processes, free_threads=st.integers(1, 5))
    def claim(self, process, free_threads):
        before = self.messages()
        allowed = {(id, at) for id, task in self.tasks.items() for at in task.claimable()}
        room = CAP - sum(at >= 0 and bool(message.owner) for (_, at), message in before.items())
        reply = claims.settle_and_claim(
            self.db, self.owner(process), [], [ClaimRequest("main", 0, 0)], ACTORS, free_threads
        )

        taken, started = [], set()
        for id, at, token, reserved in self.db.rows(
            "SELECT task_id, position, token, reserved FROM fanout.queue WHERE owner = %(id)s", {"id": process}
        ):
            message = before[id, at]
            if message.token != token:
                assert (id, at) in allowed
                assert message.deaths >= 2 or not reserved
                taken.append(at)
            if not reserved and (message.token != token or message.reserved):
                started.add(token)
            message.owner, message.token, message.reserved = process, token, reserved
        assert {row[1] for row in reply.claims} == started
        mine = [message for message in before.values() if message.owner == process and not message.reserved]
        assert len(mine) == 1 or not any(message.deaths >= 2 for message in mine)

        control = min(free_threads, sum(at < 0 for _, at in allowed))
        children = min(free_threads - control, room, sum(at >= 0 for _, at in allowed))
        assert sum(at >= 0 for at in taken) <= room
        if all(message.deaths < 2 for message in before.values()):
            assert (len(taken), sum(at < 0 for at in taken)) == (control + children, control)
        for message_id, token, _, _, id, at, attempt, *_ in sorted(reply.claims, key=lambda row: row[4:6]):
            assert at < 0 or attempt == self.tasks[id].items[at].retries + 1
            self.runs.append(Settlement(message_id, token, id, at, Outcome.SUCCEEDED))
            self.history.append(self.runs[-1])

    @rule(process=processes, rounds=st.integers(1, 3))
    def work(self, process, rounds):
        """A stretch of ordinary work, so that runs get deep: the managers do their part, and the process claims."""
        for _ in range(rounds):
            for run in self.managers():
                if not self.tasks[run.task_id].frozen:
                    self.store_listed(run, 4, last=True)
                self.runs.remove(run)
                self.record([(run, Outcome.SUCCEEDED, False)])
            self.claim(process, 4)

    @rule(
        endings=st.lists(st.tuples(picks, any_outcome, st.booleans()), min_size=1, max_size=4),
        then=st.none() | processes,
    )
    def settle(self, endings, then):
        if not self.runs:
            self.work(process=1, rounds=2)
        self.record([(self.runs.pop(n % len(self.runs)), outcome, wait) for n, outcome, wait in endings if self.runs])
        if then:
            self.claim(then, 4)

    @rule(endings=st.lists(st.tuples(picks, any_outcome), min_size=1, max_size=4))
    def settle_late_or_again(self, endings):
        newest_first = self.history[::-1]
        self.record([(run, outcome, False) for run, outcome in {pick(newest_first, n): v for n, v in endings}.items()])

    def store_listed(self, run, count, last):
        task = self.tasks[run.task_id]
        start = len(task.items)
        keys = arrays.texts([str(start + n) for n in range(count)])
        batch = tasks.ItemBatch(start, start + count, last, keys, keys)
        stands = task.holds(MANAGER, run.token)
        assert managing.store_listed(self.db, run.task_id, run.token, batch) == (stands or None)
        if stands:
            task.store_listed(count, last)
        managing.store_listed(self.db, run.task_id, run.token, batch)  # As after a lost reply.

    @rule(which=picks, count=st.integers(0, 3), last=st.booleans(), afresh=st.booleans())
    def list_or_dispatch(self, which, count, last, afresh):
        if not self.managers():
            self.claim(process=3, free_threads=1)
            return
        run = pick(self.managers(), which)
        task = self.tasks[run.task_id]
        stands = task.holds(MANAGER, run.token)
        if task.frozen:
            assert managing.dispatch(self.db, run.task_id, run.token) == (task.dispatch() if stands else None)
            return
        if afresh:
            assert managing.restart_listing(self.db, run.task_id, run.token) == (False if stands else None)
            task.items = [] if stands else task.items
        self.store_listed(run, count, last)

    @rule(process=processes, keep=st.integers(0, 3))
    def attach(self, process, keep):
        old = self.owner(process)
        self.epochs[process] += 1
        held = [message.token for message in self.messages().values() if message.owner == process][:keep]
        assert claims.attach(self.db, self.owner(process), held)
        self.release([process], "released", held)
        assert not claims.attach(self.db, old, [])
        assert claims.settle_and_claim(self.db, old, [], [ClaimRequest("main", 0, 0)], ACTORS, 5).claims == []

    @rule(process=processes)
    def reclaim(self, process):
        worker = WORKER_OF[process]
        assert workers.reclaim(self.db, worker) is None
        self.db.rows("UPDATE fanout.worker SET expires_at = now() WHERE id = %(id)s", {"id": worker})
        assert (
            claims.settle_and_claim(self.db, self.owner(process), [], [ClaimRequest("main", 0, 0)], ACTORS, 5).claims
            == []
        )
        owners = [each for each in WORKER_OF if WORKER_OF[each] == worker]
        assert workers.reclaim(self.db, worker) == self.release(owners, "lapsed")
        self.start_worker(worker)
        self.claim(process, 4)

    @rule(
        which=picks, actions=st.lists(st.sampled_from(["retry", "resume", "pause", "cancel"]), min_size=1, max_size=2)
    )
    def control(self, which, actions):
        id, task = pick(list(self.tasks.items()), which)
        for action in actions:
            assert tasks.control(self.db, id, action) == (task.state, task.control(action))

    @rule(which=picks, added=st.integers(0, 4), redone=st.lists(picks, max_size=3))
    def add_or_redo(self, which, added, redone):
        id, task = pick(list(self.tasks.items()), which)
        if positions := {n % task.total for n in redone if task.total}:
            assert editing.redo(self.db, id, positions, []).changed == task.edit(0, positions)
        else:
            keys = arrays.texts([str(n) for n in range(task.total + added)])
            reply = editing.add(self.db, id, None, [tasks.ItemBatch(0, task.total + added, True, keys, keys)])
            assert reply.changed == task.edit(added, ())

    @rule(which=picks)
    def clear(self, which):
        everything = list(self.tasks.items())
        id, task = pick([each for each in everything if each[1].clearing] or everything, which)
        tasks.clear_batch(self.db, id)
        task.clear_batch()

    @rule()
    def backoffs_end(self):
        for table in ("queue", "item"):
            self.db.rows(f"UPDATE fanout.{table} SET due_at = now() WHERE due_at > now()")
        for task in self.tasks.values():
            for each in (*task.items, *task.messages.values()):
                each.delayed = False

    @rule(after_a_day=st.sampled_from([False, False, True]), lose=st.none() | picks)
    def sweep(self, after_a_day, lose):
        if after_a_day:
            self.db.rows(A_DAY_PASSES)
        report = sweep(self.db)
        assert (report.restored_messages, report.recounted, report.closed, report.problems) == (0, [], [], {})
        self.seen["force-closed"] += len(report.force_closed)
        for task in self.tasks.values():
            if after_a_day:
                task.sweep_after_a_day()
            task.clear_all()
        if lose is not None and not after_a_day and self.messages():
            id, at = pick(sorted(self.messages()), lose)
            self.db.rows("DELETE FROM fanout.queue WHERE task_id = %(id)s AND position = %(at)s", {"id": id, "at": at})
            self.seen["restored"] += sweep(self.db).restored_messages
            self.tasks[id].lose_and_repair(at)

    @invariant()
    def the_tables_equal_the_model(self):
        assert self.db.rows(STORED) == [
            (
                *(id, task.state, task.total),
                *map(task.count, ("succeeded", "failed", "cancelled")),
                *(ON_FINISH in task.messages, task.finish_failed),
                [[item.state, item.retries, item.result] for item in task.items],
                [[at, each.owner, each.token, each.deaths] for at, each in sorted(task.messages.items())],
                task.closes,
            )
            for id, task in self.tasks.items()
        ]

    @invariant()
    def no_task_is_stranded(self):
        for task in self.tasks.values():
            assert task.closed or task.state == "paused" or task.clearing or task.messages
        assert sum(at >= 0 and bool(message.owner) for (_, at), message in self.messages().items()) <= CAP

    def teardown(self):
        self.seen.update(f"task {state}" for task in self.tasks.values() for state in task.closes)
        self.seen["reopened"] += sum(len(task.closes) > 1 for task in self.tasks.values())
