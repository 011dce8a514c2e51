"""The short form of `make chaos`: one fault of each kind. Its evidence is then falsified, to test the checks."""

import copy
import math
from types import SimpleNamespace

import pytest

from fanout_core.upkeep.report import Report
from tests.chaos import checking, checks, paying
from tests.chaos.evidence import Evidence
from tests.chaos.faults import KINDS
from tests.chaos.report import report
from tests.chaos.run import Options, run_chaos
from tests.chaos.sabotage import SABOTAGES, sabotage
from tests.chaos.scripts import GROUP_CAPS, PRICE
from tests.chaos.spans import by_group

SHORT = Options(items=1000, faults=len(KINDS), pods=(2, 1, 1), busy=("narrow", "open"))


@pytest.mark.slow
@pytest.mark.timeout(400)  # Every fault waits for work to hit and for a worker to start, however busy the machine is.
def test_every_guarantee_holds_through_one_fault_of_each_kind(tmp_path):
    evidence = run_chaos(SHORT, tmp_path)
    violations = checking.violations(evidence)
    print(report(evidence, violations))

    assert not any(violations.values()), f"the logs are in {tmp_path}"
    assert {fault.kind for fault in evidence.faults if fault.landed} == set(KINDS)
    assert len(evidence.items) >= SHORT.items
    assert evidence.economy["batches"] and evidence.reclaims and evidence.timed_out and evidence.sweeps
    assert any(claim.follows for claim in evidence.claims.values())
    assert any(evidence.cause_of_loss(run.token) for run in evidence.lost_runs)

    assert {check for check, _ in FORGERIES} == set(checking.CHECKS.values())
    for check, forge in FORGERIES:
        forged = copy_of(evidence)
        forge(forged)
        assert list(check(forged)), f"{check.__name__} did not notice {forge.__name__}"


@pytest.mark.parametrize("name", SABOTAGES)
def test_each_sabotage_finds_what_it_removes(url, name):
    assert sabotage(url, name) > 0


FORGERIES = []


def noticed_by(check):
    return lambda forge: FORGERIES.append((check, forge))


def copy_of(evidence):
    """Its lists and dicts are new, and it has worked nothing out yet."""
    forged = Evidence.__new__(Evidence)
    vars(forged).update(
        {name: copy.copy(value) for name, value in vars(evidence).items() if not hasattr(Evidence, name)}
    )
    return forged


def altered(row, **fields):
    row = copy.copy(row)
    for name, value in fields.items():
        setattr(row, name, value)
    return row


def a_success(e):
    return next(change for change in e.item_changes if change.state == "succeeded")


def at_one_moment(e, runs, **times):
    for run in runs:
        if not e.reclaim_of(run.token):
            e.runs[run.token] = altered(run, **times)


@noticed_by(checks.economy_pays_once)
def a_batch_ordered_twice(e):
    e.economy["paid"] = e.economy["paid"] + e.economy["paid"]


@noticed_by(checks.work_ended)
def a_message_left_behind(e):
    e.messages.append(SimpleNamespace(task_id=1, position=0, state="queued"))


@noticed_by(checks.sweeper_is_idle)
def a_wake_that_only_the_sweeper_made(e):
    e.sweeps.append(Report(restored_messages=1))


@noticed_by(checks.items_are_whole)
def a_missing_item(e):
    e.items.pop()


@noticed_by(checks.one_outcome)
def a_second_outcome(e):
    e.item_changes.append(a_success(e))


@noticed_by(checks.one_outcome)
def an_item_blamed_for_deaths_that_it_never_met(e):
    number, item = next(
        (number, item)
        for number, item in enumerate(e.items)
        if item.state == "succeeded" and len(e.claims_of[item.task_id, item.position]) == 1
    )
    e.items[number] = altered(item, state="failed", error="4 times, twice while it ran alone")


@noticed_by(checks.only_owners_write)
def a_result_from_no_run(e):
    del e.runs[a_success(e).run]


@noticed_by(checks.only_owners_write)
def a_late_result(e):
    token = a_success(e).run
    e.releases[token] = altered(e.releases[token], xid=0)


@noticed_by(paying.steps_are_kept)
def a_paid_step_that_was_not_stored(e):
    run = next(
        run
        for run in e.runs.values()
        if run.step == run.token and not e.cause_of_loss(run.token) and run.token not in e.timed_out
    )
    e.runs[run.token] = altered(run, step=None)


@noticed_by(paying.spending_adds_up)
def spending_counted_twice(e):
    task = next(task for task in e.tasks.values() if task.usd)
    e.tasks[task.id] = altered(task, usd=task.usd + PRICE)


@noticed_by(paying.spending_is_recorded)
def a_run_whose_spending_is_lost(e):
    run = next(run for run in e.runs.values() if not run.pays and not e.cause_of_loss(run.token))
    e.runs[run.token] = altered(run, pays=True, paid=run.start)


@noticed_by(paying.cache_is_shared)
def a_value_from_another_group(e):
    run = next(run for run in e.runs.values() if run.cached)
    e.runs[run.token] = altered(run, cached=next(other.token for other in e.runs.values() if not other.computed))


@noticed_by(paying.cache_is_shared)
def values_that_are_computed_again(e):
    e.runs = {token: altered(run, computed=run.start) if run.cached else run for token, run in e.runs.items()}


def a_sound_charge(e):
    return next(charge for charge in e.charges if charge.number and not e.cause_of_loss(charge.run))


@noticed_by(paying.answers_are_bought_once)
def an_answer_bought_twice(e):
    e.charges.append(altered(a_sound_charge(e), number=10**9))


@noticed_by(paying.bill_is_recorded)
def a_call_that_is_not_on_record(e):
    e.calls = [row for row in e.calls if (row.task_id, row.position) != a_sound_charge(e).asked[:2]]


@noticed_by(paying.bill_is_recorded)
def a_call_that_is_not_in_the_ledger(e):
    run = a_sound_charge(e).run
    e.spending = [row for row in e.spending if row.token != run]


@noticed_by(checks.edits_apply)
def a_redo_that_did_nothing(e):
    order = next(order for order in e.orders.values() if order.steering is None and order.params["count"])
    edit = {"edited": {0}, "edited_at": math.inf, "sent": 1, "changed": 1}
    e.orders[order.task] = altered(order, params=order.params | {"steering": "redo"}, **edit)


@noticed_by(checks.edits_apply)
def a_result_for_data_that_was_replaced(e):
    item = next(item for item in e.items if item.state == "succeeded")
    e.items.append(altered(item, data=item.data | {"edition": 3}))


@noticed_by(checks.outcomes_are_saved)
def a_row_written_twice(e):
    e.saved.append(e.saved[0])


@noticed_by(checks.outcomes_are_saved)
def a_row_never_written(e):
    e.saved.pop()


@noticed_by(checks.parents_wait)
def second_subtasks(e):
    e.tasks |= {-task.id: task for task in e.tasks.values() if task.parent_id}


@noticed_by(checks.parents_wait)
def parents_that_did_not_wait(e):
    e.task_changes = [altered(change, at=math.inf) for change in e.task_changes]


@noticed_by(checks.counters_equal_rows)
def a_miscount(e):
    e.samples.append([(1, 10, 9, 0, 0, 10, 8, 0, 0)])


@noticed_by(checks.closed_once)
def a_second_close(e):
    e.task_changes.append(next(change for change in e.task_changes if change.closed))


@noticed_by(checks.retries_need_errors)
def a_retry_spent_on_a_death(e):
    token = next(run.token for run in e.lost_runs if run.ending is None)
    e.releases[token] = altered(e.releases[token], spent_retry=True)


@noticed_by(checks.retries_need_errors)
def an_early_timeout(e):
    token = next(iter(e.timed_out))
    e.releases[token] = altered(e.releases[token], at=e.claims[token].at)


@noticed_by(checks.halts_hold)
def a_claim_during_a_pause(e):
    order = e.order_of(a_success(e).task)
    e.orders[order.task] = altered(order, halts=[(0, math.inf)])


@noticed_by(checks.caps_hold)
def claims_that_are_never_released(e):
    e.releases.clear()


@noticed_by(checks.caps_hold)
def handlers_all_at_once(e):
    at_one_moment(e, list(e.runs.values()), start=1, end=2)


@noticed_by(checks.caps_hold)
def one_more_handler_than_a_group_may_have(e):
    claims = max(by_group(e, e.claims_under_caps["wide"]).values(), key=len)
    runs = [e.runs[claim.token] for claim in claims if claim.token in e.runs and not e.reclaim_of(claim.token)]
    at_one_moment(e, runs[: GROUP_CAPS["wide"] + 1], start=1, end=2)


@noticed_by(checks.limits_hold)
def handlers_all_inside_their_groups_limit(e):
    at_one_moment(e, [run for run in e.runs.values() if run.limit == "own"], entered=1, left=2)


@noticed_by(checks.limits_hold)
def handlers_all_inside_a_limit(e):
    at_one_moment(e, [run for run in e.runs.values() if run.limit == "scarce"], entered=1, left=2)


@noticed_by(checks.limits_hold)
def calls_with_no_turn(e):
    e.turns.clear()


@noticed_by(checks.runs_need_claims)
def a_start_after_the_lease(e):
    run = next(run for run in e.runs.values() if e.reclaim_of(run.token))
    e.runs[run.token] = altered(run, admitted=e.reclaim_of(run.token).expired + 0.001)


@noticed_by(checks.losses_need_faults)
def a_repeat_with_no_fault(e):
    e.item_changes.remove(a_success(e))


@noticed_by(checks.losses_need_faults)
def a_lapse_that_only_a_restart_explains(e):
    e.faults = [fault for fault in e.faults if fault.worker is None or fault.pid is not None]


@noticed_by(checks.postgres_is_quiet)
def a_deadlock(e):
    e.postgres_log += "2030-01-01 00:00:00.000 UTC [1] ERROR:  deadlock detected\n"


@noticed_by(checks.workers_are_quiet)
def an_internal_error(e):
    e.worker_logs.append((1, '{"event": "dispatcher_failed", "level": "error", "exception": "Traceback"}\n'))
