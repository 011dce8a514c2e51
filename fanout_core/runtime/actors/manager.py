"""The manager: list the items and freeze them, fix the total, dispatch the children, and exit."""

from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from fanout_core.model.encoding import MAX_ITEMS
from fanout_core.model.errors import Interrupted, InvalidInput, Misuse
from fanout_core.model.frames import keyed
from fanout_core.model.states import Outcome
from fanout_core.runtime.run.run import Run
from fanout_core.runtime.run.timeout import raise_if_late
from fanout_core.store.connection.database import patiently
from fanout_core.store.run import managing
from fanout_core.store.task import editing
from fanout_core.store.task.spooling import batches, spooled

T = TypeVar("T")


def manage(run: Run) -> None:
    undispatched = run.task.undispatched if run.task.frozen else _freeze(run)
    if run.task.inherits:
        if _write(run, managing.awaits_orders):  # Its collector wakes it.
            return run.claim.conclude(Outcome.PARKED, None, max(60 * run.policy.backoff, 1))
        _write(run, managing.inherit)
    # The transaction that settles this message dispatches the last batch.
    while undispatched > managing.DISPATCH_BATCH:
        if run.session.host.shared.draining:
            raise Interrupted
        undispatched = _write(run, managing.dispatch)


def list_again(run: Run) -> None:
    """Add what is new in the job's listing, all at once. The message then goes on as the task's manager."""
    with as_misuse(), spooled(listing(run), numbered=False) as listed:
        reply = _write(run, editing.add, listed)
    if reply.refusal == "full":
        raise Misuse(f"a task can have at most {MAX_ITEMS:,} items")
    if reply.refusal == "changed":
        raise Misuse(reply.other_data())
    if reply.refusal:
        raise Interrupted


def _freeze(run: Run) -> int:
    """Store the listing, in place of any that an earlier manager began. Returns the total."""
    leftovers = run.task.listed > 0
    while leftovers:
        leftovers = _write(run, managing.restart_listing)
    with as_misuse(), closing(batches(listing(run))) as listed:
        for batch in listed:
            _write(run, managing.store_listed, batch)
    return batch.end


@contextmanager
def as_misuse() -> Iterator[None]:
    """A bad item in a listing is the fault of the job's code, so no retry would help."""
    try:
        yield
    except InvalidInput as error:
        raise Misuse(str(error)) from None


def listing(run: Run) -> Iterable[Any]:
    if run.job.lister is None:
        raise Misuse(f"the job {run.job.name!r} has no `items` function on this worker")
    items: Any = keyed(run.call(run.job.lister, run.params()))
    if isinstance(items, AsyncIterable):
        items = _pull(run, items)
    # Anything else is a plain collection, or a mistake that `batches` names.
    if isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping | list | tuple | range):
        items = _until_stopped(run, items)
    listed: Iterable[Any] = items
    return listed


def _pull(run: Run, items: AsyncIterable[Any]) -> Iterator[Any]:
    source, end = aiter(items), object()
    while (item := run.wait_for(anext(source, end))) is not end:
        yield item


def _until_stopped(run: Run, items: Iterable[Any]) -> Iterator[Any]:
    call, end = run.scope.timeout.call, object()
    source = call(iter, items)
    while (item := call(next, source, end)) is not end:
        raise_if_late()
        if run.claim.cancelled:
            raise Interrupted
        yield item


def _write(run: Run, transition: Callable[..., T | None], *arguments: object) -> T:
    """An outage of the database costs the run nothing but time."""
    with run.scope.timeout.paused():
        answer = patiently(lambda: transition(run.session.db, run.task.id, run.claim.token, *arguments))
    if answer is None:
        raise Interrupted  # The task was cancelled, or another manager has replaced this one.
    return answer
