"""What must hold of steps, the cache, calls and the ledger after a chaos run."""

from collections import Counter

from tests.chaos.checking import check
from tests.chaos.evidence import grouped
from tests.chaos.scripts import ASKING, PRICE
from tests.support import vendor


@check("a step has one value, and was paid for again only after a fault or a timeout", needs_every_commit=True)
def steps_are_kept(e):
    runs_of = grouped(
        (run for run in e.runs.values() if run.step or run.paid),
        lambda run: (run.task, run.position, e.round_of(run)),
    )
    for (task, position, _), runs in runs_of.items():
        if len(values := {run.step for run in runs if run.step}) > 1:
            yield f"the step of item {task, position} gave the values {values}"
        if not values <= {run.token for run in runs}:
            yield f"the step of item {task, position} gave {values}, from before it succeeded or was refreshed"
        if "step" in e.items_of[task][position].data:
            for run in runs:
                cut_off = e.cause_of_loss(run.token) or run.token in e.timed_out
                if run.paid and run.step != run.token and not cut_off:
                    yield f"{run} paid for a step that was not stored"


@check("the ledger has what each run spent, once, for its item and those above it", needs_every_commit=True)
def spending_is_recorded(e):
    # A process writes its spending before any later outcome. It loses only what it had not written when it died.
    lost, wrote_until = {run.token for run in e.lost_runs}, {}
    for run in e.runs.values():
        if run.ending == "returned" and run.position >= 0 and run.token not in lost:
            wrote_until[run.worker, run.pid] = max(run.end, wrote_until.get((run.worker, run.pid), 0))
    recorded, expected = {row.token for row in e.spending}, Counter()
    for run in e.runs.values():
        if run.pays and run.token in recorded:
            task = e.tasks[run.task]
            above = zip(task.ancestors or (), task.ancestor_positions or (), strict=True)
            expected.update((*item, run.token, PRICE) for item in [*above, (run.task, run.position)])
        elif run.paid and (run.paid < wrote_until.get((run.worker, run.pid), 0) or not e.cause_of_loss(run.token)):
            yield f"what {run} spent is not in the ledger"
    by_hand = (row for row in e.spending if e.tasks[row.task_id].job not in ASKING)
    stored = Counter((row.task_id, row.position, row.token, row.amount) for row in by_hand)
    yield from (f"the ledger and the runs differ in {row}" for row in (stored - expected) + (expected - stored))


@check("what tasks and jobs have spent is the sum of the ledger")
def spending_adds_up(e):
    entries, jobs = grouped(e.spending, lambda row: row.task_id), Counter()
    for task in e.tasks.values():
        if (task.usd or 0) != (total := sum(row.amount for row in entries[task.id])):
            yield f"task {task.id} has spent {task.usd}, and its ledger has {total}"
        jobs[task.job] += (task.usd or 0) * (task.parent_id is None)
    if (totals := Counter({row.job: row.amount for row in e.job_spending})) != jobs:
        yield f"the jobs have spent {totals}, and their tasks {jobs}"


@check("a cached value stays in its job and group, and is computed only until one is shared", needs_every_commit=True)
def cache_is_shared(e):
    def key_of(run):
        return e.tasks[run.task].job, e.order_of(run.task).group, e.items_of[run.task][run.position].data["cached"]

    succeeded = {change.run for change in e.item_changes if change.state == "succeeded"}
    for key, runs in grouped((run for run in e.runs.values() if run.cached or run.computed), key_of).items():
        computed = {run.token: run for run in runs if run.computed}
        shared = [e.releases[run.token].at for run in runs if run.token in succeeded]
        for run in runs:
            refreshed = e.refreshes_before(run)
            if run.cached and run.cached not in computed:
                yield f"{run} was given {run.cached}, which no run computed for {key}"
            elif refreshed and run.cached and not _in_same_round(e, run, computed[run.cached]):
                yield f"{run} was refreshed, and yet given the value of {computed[run.cached]}"
            elif run.computed and not refreshed and any(at < e.claims[run.token].at for at in shared):
                yield f"{run} computed {key}, after an item had succeeded with it"


def _in_same_round(e, run, other):
    same_item = (run.task, run.position) == (other.task, other.position)
    return same_item and e.refreshes_before(run) == e.refreshes_before(other)


@check("no good answer was bought twice, but for calls that a fault cut off", needs_every_commit=True)
def answers_are_bought_once(e):
    def question_of(run, nth):
        return run.task, run.position, nth, e.refreshes_before(run)

    recorded = _numbers_on_record(e)
    good = (charge for charge in e.charges if charge.number)
    bought = grouped(good, lambda charge: question_of(e.runs[charge.run], charge.asked[2]))
    had = grouped(
        ((run, nth, number) for run in e.runs.values() for nth, number in enumerate(run.answers)),
        lambda answer: question_of(*answer[:2]),
    )
    for question in bought.keys() | had.keys():
        charges, numbers = bought[question], {number for _, _, number in had[question]}
        kept = [each.number for each in charges if each.number in recorded or not e.cause_of_loss(each.run)]
        if len(kept) > 1 or not numbers <= set(kept):
            yield f"for {question} the vendor billed {charges}, and the item's runs had {numbers}"


@check("the calls on record and the ledger equal the bill, but for calls that a fault cut off", needs_every_commit=True)
def bill_is_recorded(e):
    billed, recorded = {charge.number: charge for charge in e.charges if charge.number}, _numbers_on_record(e)
    for row in e.calls:
        charge = billed.get(_number_of(row))
        if row.call["usd"] != str(vendor.PRICE) or (charge and charge.asked[:2] != (row.task_id, row.position)):
            yield f"the call {row} is not what the vendor billed: {charge}"
    on_record = Counter((row.task_id, row.position) for row in e.calls)
    spent = Counter()
    for row in e.spending:
        if e.tasks[row.task_id].job in ASKING:
            spent[row.task_id, row.position] += row.amount / vendor.PRICE
    charges_of = grouped(e.charges, lambda charge: charge.asked[:2])
    for where in charges_of.keys() | on_record.keys() | spent.keys():
        charges = charges_of[where]
        # A run's calls come one after another, so a fault can cut off only its last.
        last = {charge.run: charge for charge in charges}.values()
        cut_off = sum(bool(e.cause_of_loss(each.run)) and each.number not in recorded for each in last)
        if not len(charges) - cut_off <= on_record[where] <= spent[where] <= len(charges):
            yield (
                f"item {where} was billed {charges}, of which {cut_off} may have been cut off; "
                f"it has {on_record[where]} calls on record and {spent[where]} in the ledger"
            )


def _number_of(row):
    return int(row.call["request_id"].removeprefix("req_"))


def _numbers_on_record(e):
    return {_number_of(row) for row in e.calls}
