"""Reading the record of a task's calls."""

from collections.abc import Iterator
from typing import NamedTuple

from fanout_core.api.backend import Backend
from fanout_core.api.watching.polling import status_of
from fanout_core.model.calls import Call
from fanout_core.store.run import calls

_PAGE = 500
_MOST_READS = 200  # For one page, since a tree may have a million subtasks with no calls. One read may be a repeat.


class Place(NamedTuple):
    """Where to read on: in the task that `subtasks` leads down to, after `cursor`."""

    subtasks: tuple[int, ...] = ()
    cursor: calls.Cursor = calls.Cursor()


class Found(NamedTuple):
    """Reading from `place` gives this call first. `size` is the bytes of its two bodies."""

    place: Place
    call: Call
    size: int


def of_task(backend: Backend, number: int, position: int | None = None, *, bodies: bool = True) -> Iterator[Call]:
    """A task's own calls, or one item's, and then those of the subtasks that it made."""
    for found, _ in _walk(backend, number, position, Place(), _PAGE, bodies):
        yield from (each.call for each in found)


def page(
    backend: Backend, number: int, position: int | None, start: Place, limit: int, *, bodies: bool
) -> tuple[list[Found], Place | None]:
    """Some of those calls, and where the rest begin. It ends early once it has 4 MiB of bodies, or has read much."""
    kept: list[Found] = []
    size = 0
    for reads, (found, after) in enumerate(_walk(backend, number, position, start, limit + 1, bodies), 1):
        for each in found:
            if len(kept) == limit or size >= calls.PAGE_BYTES:
                return kept, each.place
            kept.append(each)
            size += each.size if bodies else 0
        if reads >= _MOST_READS or size >= calls.PAGE_BYTES:
            return kept, after
    return kept, None


def _walk(
    backend: Backend,
    number: int,
    position: int | None,
    start: Place,
    limit: int,
    bodies: bool,
    above: tuple[int, ...] = (),
) -> Iterator[tuple[list[Found], Place]]:
    """What each read finds, and the place after it."""
    db, after = backend.db, start.cursor
    while not start.subtasks:
        rows = calls.page(db, number, after, limit, position, bodies=bodies)
        after = rows[-1][0] if rows else after
        yield (
            [Found(Place(above, cursor.just_before()), call, size) for cursor, call, size in rows],
            Place(above, after),
        )
        if not rows:
            break
    if status_of(backend, number).has_subtasks:
        subtask = start.subtasks[0] - 1 if start.subtasks else 0
        while subtask := calls.next_subtask(db, number, subtask, position):
            within = Place(start.subtasks[1:], start.cursor) if start.subtasks[:1] == (subtask,) else Place()
            yield from _walk(backend, subtask, None, within, limit, bodies, (*above, subtask))
