"""Adding to a task, running it again, looking into an item, and deleting it. See the methods of Task."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, get_args

import structlog

from fanout_core.api.backend import Backend
from fanout_core.api.results import calls
from fanout_core.api.submission import options, uploading
from fanout_core.api.submission.resubmitting import resubmit
from fanout_core.api.watching import polling
from fanout_core.model.encoding import MAX_ITEMS, check_key, loads
from fanout_core.model.errors import Conflict, DatabaseUnavailable, InvalidInput, ListingFailed, NotFound, no_such_task
from fanout_core.model.states import Changed
from fanout_core.model.values import ItemDetails, TaskStatus
from fanout_core.model.words import some_keys
from fanout_core.store.connection.caller_transaction import CallerConnection, CallerTransaction
from fanout_core.store.connection.database import Executor
from fanout_core.store.migration import schema
from fanout_core.store.run import history
from fanout_core.store.task import editing, items, subtasks, tasks, uploads
from fanout_core.store.task.spooling import spooled
from fanout_core.telemetry import traces

_NAMED = 20
_REASONS = {
    "subtask": "by itself, since it is a subtask; delete its root task",
    "listing": "while its items are being listed",
    "finishing": "until its on_finish has ended",
    "cancelling": "while it is cancelling",
}

log = structlog.get_logger(__name__)


def check_is_root(db: Executor, task_id: int, action: str) -> None:
    """A subtask that ran by itself would pass its root's pause and budget, and its parent would miss its results."""
    if (root := tasks.root_above(db, task_id)) is not None:
        raise Conflict(
            f"cannot {action} task {task_id} by itself, since it is a subtask; {action} its root, task {root}"
        )


def check_changed(changed: str) -> Changed:
    if changed not in get_args(Changed):
        raise InvalidInput(f"changed must be one of {', '.join(get_args(Changed))}, not {changed!r:.60}", "changed")
    return cast(Changed, changed)


def add(backend: Backend, task_id: int, given: Iterable[Any], changed: Changed, *, remote: bool = False) -> int:
    """`remote` says that the items came through the HTTP API, which makes the whole task remote."""
    check_changed(changed)
    check_is_root(backend.db, task_id, "add to")
    with spooled(given, numbered=False) as batches:
        reply = editing.add(backend.db, task_id, None, batches, remote=remote, changed=changed)
    return _changed(reply, "add to", task_id)


def add_upload(backend: Backend, status: TaskStatus, upload_id: str, changed: Changed, *, by_name: bool = False) -> int:
    task_id = int(status.id)
    check_is_root(backend.db, task_id, "add to")
    uploading.items(backend.db, upload_id, status.job)  # It must be whole, and for this job.
    # The task takes the upload first, so that it never has items whose files may be deleted.
    with backend.db.transaction() as session:
        uploads.take(session, task_id, upload_id)
    given = uploading.as_known_to(backend.db, task_id, upload_id, by_name=by_name)
    return add(backend, task_id, given, changed, remote=True)


def preview(backend: Backend, task_id: int, given: Iterable[Any]) -> dict[str, Any]:
    """Which of the items are "new", "same" and "changed": a `count` and some `keys` of each. Nothing is added."""
    check_is_root(backend.db, task_id, "add to")
    with spooled(given, numbered=False) as batches:
        found = editing.preview(backend.db, task_id, batches, _NAMED)
    return {kind: {"count": count, "keys": keys} for kind, (count, keys) in found.items()} | {"namesakes": {}}


def preview_upload(backend: Backend, status: TaskStatus, upload_id: str, *, by_name: bool) -> dict[str, Any]:
    db, task_id = backend.db, int(status.id)
    namesakes = uploading.namesakes(db, task_id, uploading.items(db, upload_id, status.job))
    given = uploading.as_known_to(db, task_id, upload_id, by_name=by_name)
    return preview(backend, task_id, given) | {"namesakes": namesakes}


def list_again(backend: Backend, status: TaskStatus, changed: Changed, *, wait: bool) -> int | None:
    task_id = int(status.id)
    check_is_root(backend.db, task_id, "add to")
    job = options.find_job(backend.db, backend.catalog, status.job)
    if not job.has_items:
        raise InvalidInput(
            f"the job {job.name!r} has no `items` function, so it must be given the items to add", "items"
        )
    _changed(editing.request_listing(backend.db, task_id, check_changed(changed)), "add to", task_id)
    [added] = polling.blocking(backend, watch_listing(backend, task_id)) if wait else [None]
    return added


def redo(backend: Backend, status: TaskStatus, keys: Iterable[str], refresh: Iterable[str]) -> int:
    task_id, wanted, names = int(status.id), strings(keys, "keys"), strings(refresh, "refresh")
    check_is_root(backend.db, task_id, "redo items of")
    if not wanted:
        return 0
    found = editing.positions(backend.db, task_id, wanted)
    if unknown := [key for key in wanted if key not in found]:
        if status.total is None:
            raise Conflict(f"cannot redo items of task {task_id} {_REASONS['listing']}")
        raise unknown_keys(task_id, unknown)
    return _changed(editing.redo(backend.db, task_id, found.values(), names), "redo items of", task_id)


def rerun(
    backend: Backend,
    task_id: int,
    changes: Mapping[str, Any],
    connection: "CallerConnection | None" = None,
    *,
    remote: bool = False,
) -> int:
    """Returns the new task's id. `changes` are fields of Options, which came over HTTP if `remote`."""
    db = schema.checked(backend.unchecked if connection is None else CallerTransaction(connection))
    first = editing.submitted(db, task_id)
    if first is None:
        raise no_such_task(str(task_id))
    if first.total is None:
        raise Conflict(f"cannot rerun task {task_id}, since its items have not been listed")
    same = options.Options(
        params=loads(first.params),
        priority=first.priority,
        max_failed=first.max_failed,
        group=first.group,
        budget=first.budget,
        sample=first.sample,
        economy=first.economy,
        remote=first.remote,
    )
    given = replace(same, **{name: value for name, value in changes.items() if name != "params" or value is not None})
    given = replace(
        given, refresh=strings(given.refresh, "refresh"), script_only=given.script_only and first.script_only
    )
    if remote and not options.same_params(json.dumps(given.params), first.params):
        given = replace(given, remote=True)
    with traces.submission(first.job) as span:
        job = options.find_job(db, backend.catalog, first.job)
        new = replace(given.new_task(job, backend.catalog), total=first.total)
        new_id, first_params = tasks.create_copy(db, new, task_id)
        span.set("task_id", str(new_id))
    if first_params is not None:
        # Only what this call names may change the task that has the key.
        known = editing.submitted(db, new_id) or first
        kept: dict[str, Any] = {"priority": known.priority, "max_failed": None, "budget": None, "sample": None}
        kept["economy"] = False
        asked = replace(given, **{name: value for name, value in kept.items() if name not in changes})
        resubmit(db, backend.catalog, new_id, asked.new_task(job, backend.catalog), asked, task_id)
    return new_id


def delete(backend: Backend, task_id: int) -> None:
    used = uploads.of_task(backend.db, task_id)
    _changed(editing.delete(backend.db, task_id), "delete", task_id)
    while editing.purge_batch(backend.db, task_id):
        pass
    for problem in filter(None, uploading.remove_unused(backend.db, used) if used else ()):
        log.warning("upload_left_to_the_sweeper", task_id=str(task_id), error=problem)


def position_of(backend: Backend, task_id: int, key: str) -> int:
    if (position := editing.positions(backend.db, task_id, [check_key(key)]).get(key)) is None:
        polling.status_of(backend, task_id)  # Raises if it is the task that has gone.
        raise unknown_keys(task_id, [key])
    return position


def item(backend: Backend, task_id: int, key: str) -> ItemDetails:
    db, position = backend.db, position_of(backend, task_id, key)
    if not (page := items.page(db, task_id, state=None, after=position - 1, limit=1)):
        raise unknown_keys(task_id, [key])
    runs, steps = history.failed_runs(db, task_id, position), history.steps(db, task_id, position)
    made, sleeps_until = subtasks.waits_of(db, task_id, position)
    return ItemDetails(
        **vars(page[0]),
        history=runs,
        read_calls=lambda: calls.of_task(backend, task_id, position),
        steps=steps,
        subtasks=made,
        sleeps_until=sleeps_until,
    )


def watch_listing(backend: Backend, task_id: int) -> polling.Watch[int | None]:
    """How many items the job's new listing added, or None as soon as no worker can make it."""
    while True:
        with suppress(DatabaseUnavailable):
            listing = editing.relisting(backend.db, task_id)
            if listing is None:
                raise no_such_task(str(task_id))
            if listing.error is not None and listing.error.startswith(editing.OTHER_DATA):
                raise Conflict(f"cannot add to task {task_id}: {listing.error}")
            if listing.error is not None:
                raise ListingFailed(f"task {task_id} could not list its items again: {listing.error}")
            if not (listing.wanted and listing.served):
                yield None if listing.wanted else listing.added
                return
        yield polling.Pause(task_id, polling.POLL)


def _changed(reply: editing.Reply, action: str, task_id: int) -> int:
    if reply.refusal == "missing":
        raise no_such_task(str(task_id))
    if reply.refusal == "full":
        raise InvalidInput(f"a task can have at most {MAX_ITEMS:,} items", "items")
    if reply.refusal == "changed":
        raise Conflict(f"cannot {action} task {task_id}: {reply.other_data()}")
    if reply.refusal:
        reason = _REASONS.get(reply.refusal, f"while it is {reply.refusal}; cancel it first")
        raise Conflict(f"cannot {action} task {task_id} {reason}")
    return reply.changed


def strings(given: Iterable[str], field: str) -> list[str]:
    """One string stands for itself, and not for its characters."""
    if not isinstance(given, Iterable):
        raise InvalidInput(f"{field} must be a list of strings, not {type(given).__name__}", field)
    try:
        return list(dict.fromkeys(map(check_key, [given] if isinstance(given, str) else given)))
    except InvalidInput as error:
        raise InvalidInput(f"{field}: {error}", field) from None


def unknown_keys(task_id: int, keys: list[str]) -> NotFound:
    return NotFound(f"task {task_id} has no item with {some_keys(keys, len(keys))}")
