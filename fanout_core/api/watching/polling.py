"""The calls that wait on a task, written once for threads and for asyncio.

Each is a generator that reads the database and yields values, or a Pause when there is nothing new. It never sleeps:
`blocking` does that for a thread, and api/aio.py for a coroutine.
"""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from fanout_core.api.backend import Backend
from fanout_core.api.watching.following import Follower
from fanout_core.model.errors import DatabaseUnavailable, InvalidInput, no_such_task
from fanout_core.model.states import ItemState, TaskState, parse_state
from fanout_core.model.values import Event, ItemRecord, TaskStatus
from fanout_core.runtime.run.timeout import raise_if_late
from fanout_core.store.connection import listener
from fanout_core.store.operation import task_workers, waiting
from fanout_core.store.task import events, items, tasks
from fanout_core.store.task.events import Reading

T = TypeVar("T")

POLL = 0.5  # Seconds between reads while waiting, in case a notification was missed.
_OPEN_STATES = (ItemState.PENDING, ItemState.PROCESSING)
_ITEM_PAGE = 1000
_TASK_PAGE = 100


@dataclass(frozen=True)
class Pause:
    """Read again when the task changes, and after `seconds` at the latest. Only a change that is `wanted` matters."""

    task: int
    seconds: float = math.inf
    wanted: Callable[[Reading], bool] = lambda _: True


Watch = Generator[T | Pause, None, None]


def blocking(backend: Backend, watch: Watch[T], task: int | None = None) -> Iterator[T]:
    """A watch's values, with its pauses slept on this thread. Naming its `task` can save a read."""
    ahead = [Pause(task)] if task is not None and backend.listener.is_open else []
    changed, heard, notified = threading.Event(), None, False
    with closing(watch), ExitStack() as subscription:
        for step in chain(ahead, watch):
            if not isinstance(step, Pause):
                yield step
                continue
            raise_if_late()  # A handler may be the one that waits.
            if step.task == heard:
                # What happens just after a notification gets none of its own.
                notified = changed.wait(min(step.seconds, listener.COALESCE if notified else POLL))
                changed.clear()
            else:  # Read again at once, since it may have changed before anyone listened.
                heard = step.task
                subscription.close()
                subscription.enter_context(
                    backend.listener.subscribed(listener.TASK, str(heard), lambda _: changed.set())
                )


def endings(
    backend: Backend, numbers: Sequence[int], timeout: float | None, stop_on_pause: bool = False
) -> Watch[TaskStatus]:
    """Each task's status once it is done. It waits on the first that is not, and then reads on from there in pages."""
    since, ended = time.monotonic(), 0
    while page := numbers[ended : ended + _TASK_PAGE]:
        done: dict[str, TaskStatus] = {}
        with suppress(DatabaseUnavailable):
            done = tasks.done(backend.db, page) if len(page) > 1 else {}
        for number in page:
            ended += 1
            if str(number) not in done:
                yield from _ending(backend, number, since, timeout, stop_on_pause)
                break
            yield done[str(number)]


def watch_events(backend: Backend, number: int, follower: Follower) -> Watch[Event]:
    while True:
        with suppress(DatabaseUnavailable):
            reading = events.read(backend.db, number, follower.position)
            if reading is None:
                raise no_such_task(str(number))
            yield from follower.advance(reading)
            if follower.done:
                return
            if not reading.complete:
                continue
        yield Pause(number)


def watch_items(backend: Backend, number: int, state: ItemState | str | None, follow: bool) -> Watch[ItemRecord]:
    """See Task.items."""
    wanted = None if state is None else parse_state(ItemState, state)
    if follow and wanted in _OPEN_STATES:
        raise InvalidInput(f"follow yields items that have an outcome, so none would be {wanted}", "state")
    return _outcomes(backend, number, wanted) if follow else records(backend, number, wanted)


def records(
    backend: Backend, number: int, state: ItemState | None, with_data: bool = True
) -> Generator[ItemRecord, None, None]:
    after, limit = -1, _ITEM_PAGE
    while page := items.page(backend.db, number, state=state, after=after, limit=limit, with_data=with_data):
        yield from page
        # Large items make short pages, and the rows past a page's end are looked at in vain.
        after, limit = page[-1].position, min(len(page) * 5 // 4 + 1, _ITEM_PAGE)
    status_of(backend, number)  # Raises if the task has been deleted meanwhile, which would pass for the end.


def _outcomes(backend: Backend, number: int, state: ItemState | None) -> Watch[ItemRecord]:
    """A task's items in order, each once it has an outcome, until the task has closed."""
    after, limit = -1, 16
    while True:
        try:
            closed = status_of(backend, number).closed_at is not None
            page = items.page(backend.db, number, state=None, after=after, limit=limit)
        except DatabaseUnavailable:
            yield Pause(number, POLL)
            continue
        if closed and not page:
            status_of(backend, number)
            return
        ended = next((place for place, record in enumerate(page) if record.state in _OPEN_STATES), len(page))
        yield from (record for record in page[:ended] if state in (None, record.state))
        after, limit = page[ended - 1].position if ended else after, min(2 * ended + 1, _ITEM_PAGE)
        if not page or ended < len(page):
            yield Pause(number)


def status_of(backend: Backend, number: int) -> TaskStatus:
    status = tasks.status(backend.db, number)
    if status is None:
        raise no_such_task(str(number))
    return status


def _ending(
    backend: Backend, number: int, since: float, timeout: float | None, stop_on_pause: bool
) -> Watch[TaskStatus]:
    def wanted(reading: Reading) -> bool:
        return reading.done or (stop_on_pause and reading.progress["state"] == TaskState.PAUSED)

    give_up_at = since + (math.inf if timeout is None else timeout)
    seen = "the database did not answer"
    while True:
        longest, left = POLL, give_up_at - time.monotonic()
        with suppress(DatabaseUnavailable):
            at_rest = stop_on_pause and task_workers.is_at_rest(backend.db, number)
            status = status_of(backend, number)
            paused = stop_on_pause and status.state is TaskState.PAUSED
            if status.done or (paused and at_rest):
                yield status
                return
            seen = f"it is {status.state}, with {status.settled} of {status.total or 0} items settled"
            if left <= 0 and (why := waiting.reasons(backend.db, [number]).get(number)):
                seen += f"; {why.message}"
            # Nothing announces that a paused task's last item has gone back.
            longest = 2 * listener.COALESCE if paused else math.inf
        if left <= 0:
            raise TimeoutError(f"task {number} did not end within {timeout:g} s: {seen}")
        yield Pause(number, max(min(give_up_at - time.monotonic(), longest), 0), wanted)
