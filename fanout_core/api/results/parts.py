"""What a parent reads of its subtask. A part that is missing must not pass for one whose result is None."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar, cast

from fanout_core.model.errors import PermanentError
from fanout_core.model.states import ItemState, TaskState
from fanout_core.model.values import ItemRecord, TaskStatus

T = TypeVar("T")


class _Missing(ItemRecord):
    """A part that did not succeed. Its `result` can be read only after its `state` or its `error`."""

    __slots__ = ("_seen",)

    def __getattribute__(self, name: str) -> Any:
        if name in ("state", "error"):
            object.__setattr__(self, "_seen", True)
        elif name == "result" and not hasattr(self, "_seen"):
            part = vars(self)
            why = f"failed: {part['error']}" if part["state"] is ItemState.FAILED else "was cancelled"
            raise PermanentError(
                f"the part {part['key']!r:.80} of subtask {part['task_id']} has no result, as it {why}"
            )
        return super().__getattribute__(name)


def guarded(records: Iterable[T], status: Callable[[], TaskStatus]) -> Generator[T, None, None]:
    """All of a subtask's records, for a handler that has not looked at its status."""
    empty = True
    for record in records:
        empty = False
        missing = isinstance(record, ItemRecord) and record.state is not ItemState.SUCCEEDED
        yield cast(T, _Missing(**vars(record))) if missing else record
    if empty and (ended := status()).state is not TaskState.COMPLETED:
        raise PermanentError(f"subtask {ended.id} could not list its parts: {ended.error or 'it was cancelled'}")
