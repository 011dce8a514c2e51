"""Why a task is not moving."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fanout_core.model.values import OpenBatch, Waiting, WaitingReason
from fanout_core.model.words import counted
from fanout_core.store.connection.database import Executor
from fanout_core.store.operation.limit_status import span, to_key_status


@dataclass(frozen=True)
class _Facts:
    """`control` is its manager or its on_finish. `listed` is None once the listing has ended. Times are seconds."""

    id: int
    script_only: bool
    state: str
    job: str
    queue: str
    error: str | None
    finishing: bool
    listed: int | None
    idle: float
    workers: int
    able_workers: int
    busy: int
    running: int
    cap: int | None
    control_running: bool | None
    control_due_in: float | None
    ready: bool | None
    due_in: float | None
    group: str | None
    per_group: int | None
    per_process: int | None
    group_running: int
    stall: str | None
    awaited: dict[str, Any] | None  # From fanout.limit_awaited.
    on_item: dict[str, Any] | None  # Whether it is `served`, and `due_in`, while it has outcomes to take.
    budget: str | None  # Why its budget lets no more of its items start, if it holds some back.
    parked: int  # Items that wait for a subtask.
    subtask: int | None
    sleeps_until: datetime | None
    economy: dict[str, Any] | None  # From fanout.economy_facts.


def reasons(db: Executor, task_ids: Sequence[int]) -> dict[int, Waiting]:
    """What holds back each of these tasks, for those that something does."""
    rows = db.rows("SELECT id, fanout.waiting_facts(id) FROM unnest(%(ids)s::bigint[]) id", {"ids": list(task_ids)})
    found = {}
    for task_id, known in rows:
        if known is None:
            continue
        if known["sleeps_until"]:
            known["sleeps_until"] = datetime.fromisoformat(known["sleeps_until"]).astimezone(UTC)
        facts = _Facts(**known)
        if why := _why(facts):
            details = _limit_details(known["awaited"]) if why[0] == "limit" else {}
            if why[0] == "subtasks" and facts.subtask:
                below = reasons(db, [facts.subtask]).get(facts.subtask)
                why = why[0], why[1] + (f": {below.message}" if below else "")
                details = {"subtask": str(facts.subtask)}
            elif why[0] == "sleeping":
                details = {"sleeps_until": facts.sleeps_until}
            if (batches := _batches(facts)) and why[0] != "economy" and why[0] != "subtasks":
                why = why[0], f"{why[1]}; {_out(batches)}"
            found[task_id] = Waiting(*why, round(facts.idle, 3), **details, batches=batches)
    return found


def _why(f: _Facts) -> tuple[WaitingReason, str] | None:
    if f.state == "paused":
        return "paused", f"paused: {f.error}" if f.error else "paused until someone resumes it"
    if f.script_only and not f.workers:
        return "script", (
            f"a script made it, and has stopped; carry on there with `fanout run --task {f.id}` or task.run(), or give "
            f"it to the workers with `fanout resume {f.id} --on-workers` or task.resume(on_workers=True)"
        )
    if not f.workers:
        return "no_worker", f"no worker is serving the queue {f.queue}"
    if not f.able_workers:
        return "unknown_job", f"no worker on the queue {f.queue} knows the job {f.job}"
    if f.stall:
        return "stalled", f.stall
    if f.on_item and not f.on_item["served"]:
        return "unknown_job", f"no worker on the queue {f.queue} has the on_item of the job {f.job}"
    if f.on_item and f.finishing:
        if f.on_item["due_in"] is not None:
            return "on_item", f"on_item has raised, and is tried again in {span(f.on_item['due_in'])}"
        return "on_item", "its last outcomes are being handed to on_item"
    if f.economy and (f.economy["batches"] or f.economy["unordered"]) and not (f.ready or f.running):
        return "economy", _economy(f.economy, _batches(f))
    if f.control_due_in is not None:
        what = "on_finish" if f.finishing else "listing its items"
        return "backoff", f"in backoff: {what} is tried again in {span(f.control_due_in)}"
    if f.finishing and f.control_running:
        return "finishing", "on_finish is running"
    if f.listed is not None and f.control_running:
        return "listing", "its items are being listed" + (f", {f.listed:,} so far" if f.listed else "")
    if f.awaited and f.awaited["items"]:
        return "limit", f"{counted(f.awaited['items'], 'item')} waiting on {_limit(f.awaited)}"
    if f.parked and (f.state == "cancelling" or not f.ready):
        which = "its subtask" if f.parked == 1 else "their subtasks, such as"
        return "subtasks", f"{counted(f.parked, 'item')} waiting for {which} {f.subtask}"
    if f.state == "cancelling":
        return "cancelling", f"cancelling, with {counted(f.running, 'item')} still running"
    if f.awaited and f.ready and not f.running:
        return "limit", f"waiting behind other tasks on {_limit(f.awaited)}"
    if f.budget and not f.ready:
        return "budget", f.budget
    if f.ready and f.per_group is not None and f.group_running >= f.per_group:
        who = f"the group {f.group}" if f.group else "this task, as a group of its own,"
        return "at_cap", f"{who} is at its cap of {f.per_group:,} on the queue {f.queue}"
    if f.ready and f.cap is not None and f.busy >= f.cap:
        others = f", with {counted(f.busy - f.running, 'item')} of other tasks running" if f.busy > f.running else ""
        return "at_cap", f"the queue {f.queue} is at its cap of {f.cap:,}{others}"
    if f.running or f.control_running:
        return None
    if not f.ready and f.sleeps_until:
        return "sleeping", f"sleeping: the next item wakes at {f.sleeps_until:%Y-%m-%d %H:%M:%S} UTC"
    if not f.ready and f.due_in is not None:
        return "backoff", f"in backoff: the next item is tried again in {span(f.due_in)}"
    if f.ready and f.per_process:
        return (
            "queued",
            f"waiting its turn on the queue {f.queue}, where each process runs {counted(f.per_process, 'item')}",
        )
    return "queued", f"waiting its turn for a free thread on the queue {f.queue}"


def _batches(f: _Facts) -> list[OpenBatch]:
    found = f.economy["batches"] if f.economy else []
    return [OpenBatch(**each | {"since": datetime.fromisoformat(each["since"]).astimezone(UTC)}) for each in found]


def _economy(facts: dict[str, Any], batches: list[OpenBatch]) -> str:
    unordered = facts["unordered"] and f"{counted(facts['unordered'], 'call')} yet to be ordered in a provider's batch"
    return "; ".join(filter(None, [_out(batches) if batches else None, unordered, facts["trouble"]]))


def _out(batches: list[OpenBatch]) -> str:
    names = [f"{batch.provider}'s {batch.id or 'batch that is not yet confirmed'}" for batch in batches]
    which = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
    calls = counted(sum(batch.calls for batch in batches), "call")
    return f"{calls} out since {batches[0].since:%Y-%m-%d %H:%M:%S} UTC, in {which}"


def _limit(awaited: dict[str, Any]) -> str:
    key = to_key_status(awaited)
    whose = f" for {key.owner}" if key.group else ""
    return f"the limit {key.limit}{whose}" + (f", which is {key.message}" if key.message else "")


def _limit_details(awaited: dict[str, Any]) -> dict[str, Any]:
    key = to_key_status(awaited)
    next_probe_in = key.outage and key.outage.next_probe_in
    return {"limit": key.limit, "held": key.held, "next_probe_in": next_probe_in, "found_rate": key.found_rate}
