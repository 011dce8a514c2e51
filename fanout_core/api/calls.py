"""Reading the record of a task's calls."""

from collections.abc import Iterator

from fanout_core.api.backend import Backend
from fanout_core.api.waiting import status_of
from fanout_core.model.calls import Call
from fanout_core.store import calls

_PAGE = 500


def of_task(backend: Backend, number: int, position: int | None = None) -> Iterator[Call]:
    """A task's own calls, or one item's, and then those of the subtasks that it made."""
    after = calls.Cursor()
    while page := calls.page(backend.db, number, after, _PAGE, position):
        yield from (call for _, call in page)
        after = page[-1][0]
    if status_of(backend, number).has_subtasks:
        subtask = 0
        while subtask := calls.next_subtask(backend.db, number, subtask, position):
            yield from of_task(backend, subtask)
