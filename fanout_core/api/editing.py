"""Adding to a task, running it again, looking into an item, and deleting it. See the methods of Task."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import structlog

from fanout_core.api import options, uploading, waiting
from fanout_core.api.backend import Backend
from fanout_core.model.encoding import MAX_ITEMS, check_key, loads
from fanout_core.model.errors import Conflict, DatabaseUnavailable, InvalidInput, ListingFailed, NotFound, no_such_task
from fanout_core.model.values import ItemDetails, TaskStatus
from fanout_core.store import editing, history, items, schema, subtasks, tasks, uploads
from fanout_core.store.batches import spooled
from fanout_core.store.caller_transaction import CallerConnection, CallerTransaction
from fanout_core.telemetry import traces

_KEYS_NAMED = 5
_REASONS = {
    "subtask": "by itself, since it is a subtask; delete its root task",
    "listing": "while its items are being listed",
    "finishing": "until its on_finish has ended",
    "cancelling": "while it is cancelling",
}

log = structlog.get_logger(__name__)


def add(backend: Backend, task_id: int, given: Iterable[Any], *, remote: bool = False) -> int:
    """`remote` says that the items came through the HTTP API, which makes the whole task remote."""
    with spooled(given, numbered=False) as batches:
        return _changed(editing.add(backend.db, task_id, None, batches, remote=remote), "add to", task_id)


def add_upload(backend: Backend, status: TaskStatus, upload_id: str) -> int:
    given = uploading.items(backend.db, upload_id, status.job)
    # The task takes the upload first, so that it never has items whose files may be deleted.
    with backend.db.transaction() as session:
        uploads.use(session, int(status.id), upload_id)
    return add(backend, int(status.id), given, remote=True)


def list_again(backend: Backend, status: TaskStatus, *, wait: bool) -> int | None:
    task_id = int(status.id)
    job = options.find_job(backend.db, backend.catalog, status.job)
    if not job.has_items:
        raise InvalidInput(
            f"the job {job.name!r} has no `items` function, so it must be given the items to add", "items"
        )
    _changed(editing.request_listing(backend.db, task_id), "add to", task_id)
    [added] = waiting.blocking(backend, watch_listing(backend, task_id)) if wait else [None]
    return added


def redo(backend: Backend, status: TaskStatus, keys: Iterable[str], refresh: Iterable[str]) -> int:
    task_id, wanted, names = int(status.id), _strings(keys, "keys"), _strings(refresh, "refresh")
    if not wanted:
        return 0
    found = editing.positions(backend.db, task_id, wanted)
    if unknown := [key for key in wanted if key not in found]:
        if status.total is None:
            raise Conflict(f"cannot redo items of task {task_id} {_REASONS['listing']}")
        raise _unknown(task_id, unknown)
    return _changed(editing.redo(backend.db, task_id, found.values(), names), "redo items of", task_id)


def rerun(
    backend: Backend,
    task_id: int,
    changes: Mapping[str, Any],
    connection: "CallerConnection | None" = None,
    *,
    remote: bool = False,
    warn: Callable[[str], None] = options.warn_caller,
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
        remote=first.remote,
    )
    given = replace(same, **{name: value for name, value in changes.items() if name != "params" or value is not None})
    if remote and not options.same_params(json.dumps(given.params), first.params):
        given = replace(given, remote=True)
    with traces.submission(first.job) as span:
        job = options.find_job(db, backend.catalog, first.job)
        new = replace(given.new_task(job, backend.catalog), total=first.total)
        new_id, first_params = tasks.create_copy(db, new, task_id)
        span.set("task_id", str(new_id))
    if first_params is not None:
        options.check_first_params(new, new_id, first_params, backend.catalog)
        if not editing.has_items_of(db, new_id, task_id):
            warn(options.items_ignored(new, new_id))
    return new_id


def delete(backend: Backend, task_id: int) -> None:
    used = uploads.of_task(backend.db, task_id)
    _changed(editing.delete(backend.db, task_id), "delete", task_id)
    while editing.purge_batch(backend.db, task_id):
        pass
    for problem in filter(None, uploading.remove_unused(backend.db, used) if used else ()):
        log.warning("upload_left_to_the_sweeper", task_id=str(task_id), error=problem)


def item(backend: Backend, task_id: int, key: str) -> ItemDetails:
    db = backend.db
    position = editing.positions(db, task_id, [check_key(key)]).get(key)
    if position is None or not (page := items.page(db, task_id, state=None, after=position - 1, limit=1)):
        raise _unknown(task_id, [key])
    runs, steps = history.failed_runs(db, task_id, position), history.steps(db, task_id, position)
    made, sleeps_until = subtasks.waits_of(db, task_id, position)
    return ItemDetails(**vars(page[0]), history=runs, steps=steps, subtasks=made, sleeps_until=sleeps_until)


def watch_listing(backend: Backend, task_id: int) -> waiting.Watch[int | None]:
    """How many items the job's new listing added, or None as soon as no worker can make it."""
    while True:
        with suppress(DatabaseUnavailable):
            listing = editing.relisting(backend.db, task_id)
            if listing is None:
                raise no_such_task(str(task_id))
            if listing.error is not None:
                raise ListingFailed(f"task {task_id} could not list its items again: {listing.error}")
            if not (listing.wanted and listing.served):
                yield None if listing.wanted else listing.added
                return
        yield waiting.Pause(task_id, waiting.POLL)


def _changed(reply: editing.Reply, action: str, task_id: int) -> int:
    if reply.refusal == "missing":
        raise no_such_task(str(task_id))
    if reply.refusal == "full":
        raise InvalidInput(f"a task can have at most {MAX_ITEMS:,} items", "items")
    if reply.refusal:
        reason = _REASONS.get(reply.refusal, f"while it is {reply.refusal}; cancel it first")
        raise Conflict(f"cannot {action} task {task_id} {reason}")
    return reply.changed


def _strings(given: Iterable[str], field: str) -> list[str]:
    """One string stands for itself, and not for its characters."""
    if not isinstance(given, Iterable):
        raise InvalidInput(f"{field} must be a list of strings, not {type(given).__name__}", field)
    try:
        return list(dict.fromkeys(map(check_key, [given] if isinstance(given, str) else given)))
    except InvalidInput as error:
        raise InvalidInput(f"{field}: {error}", field) from None


def _unknown(task_id: int, keys: list[str]) -> NotFound:
    named = ", ".join(f"{key!r:.80}" for key in keys[:_KEYS_NAMED])
    more = f" and {len(keys) - _KEYS_NAMED:,} more" if len(keys) > _KEYS_NAMED else ""
    return NotFound(f"task {task_id} has no item with the key{'s' * (len(keys) > 1)} {named}{more}")
