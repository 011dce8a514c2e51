"""Submitting a task: check everything, spool the items, and only then open a transaction."""

from collections.abc import Sized
from dataclasses import replace
from itertools import islice

from fanout_core.api.backend import Backend
from fanout_core.api.submission import uploading
from fanout_core.api.submission.options import Options, find_job
from fanout_core.api.submission.resubmitting import resubmit
from fanout_core.api.task import Task
from fanout_core.model.encoding import MAX_ITEMS
from fanout_core.model.errors import InvalidInput
from fanout_core.model.frames import Frame, Items, keyed
from fanout_core.model.parsing import check_name
from fanout_core.store.connection.caller_transaction import CallerConnection, CallerTransaction
from fanout_core.store.migration import schema
from fanout_core.store.task import tasks
from fanout_core.store.task.spooling import batches, spooled
from fanout_core.telemetry import traces


def submit(
    backend: Backend,
    job_name: str,
    items: Items | None,
    options: Options,
    connection: "CallerConnection | None" = None,
    upload: str | None = None,
) -> Task:
    """See Job.submit. The task keeps the `upload`, if the items are its files."""
    check_name(job_name, "job")
    items = keyed(items)
    types = items.types if isinstance(items, Frame) else None
    if isinstance(items, Sized):
        _check_length(items)
    with traces.submission(job_name) as span:
        db = backend.unchecked if connection is None else CallerTransaction(connection)
        job = find_job(db, backend.catalog, job_name)
        new = options.new_task(job, backend.catalog)
        if items is None and not job.has_items:
            raise InvalidInput(f"the job {job.name!r} has no `items` function, so it must be given its items", "items")
        schema.checked(db)

        with spooled(() if items is None else items) as spool:
            new = replace(new, total=None if items is None else spool.total)
            rest = None if spool.first.last else islice(spool, 1, None)
            task_id, first_params = tasks.create(db, new, spool.first, rest, upload, types)
            # The first worker to submit a tick decides its task.
            if first_params is not None and not options.scheduled:
                given = spool if upload is None else batches(uploading.as_known_to(backend.db, task_id, upload))
                resubmit(db, backend.catalog, task_id, new, options, None if items is None else given)
        span.set("task_id", str(task_id))
    return Task(backend, task_id)


def _check_length(items: Sized) -> None:
    refusal = f"a task can have at most {MAX_ITEMS:,} items"
    try:
        length = len(items)
    except OverflowError:
        raise InvalidInput(refusal, "items") from None
    if length > MAX_ITEMS:
        raise InvalidInput(f"{refusal}, not {length:,}", "items")
