"""Comparing a task's answers, and correcting them. See the methods of Task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from fanout_core.api.backend import Backend
from fanout_core.api.submission import editing
from fanout_core.api.watching import polling
from fanout_core.model import answers
from fanout_core.model.encoding import CORRECTION_LIMIT, encode, fitted, loads
from fanout_core.model.errors import Conflict, InvalidInput, no_such_task
from fanout_core.model.states import ItemState
from fanout_core.model.values import ItemRecord
from fanout_core.store.task import corrections, items
from fanout_core.store.task.editing import positions
from fanout_core.tables import comparing, known
from fanout_core.tables.comparing import Answers
from fanout_core.tables.comparison import Comparison, Difference


def answers_of(backend: Backend, task_id: int, only_fields: bool = False) -> Iterable[Answers]:
    return comparing.of_records(polling.records(backend, task_id, None, with_data=False), only_fields)


def compare(
    backend: Backend, task_id: int, other: Iterable[Answers], columns: Iterable[str] | None, only_fields: bool = False
) -> Comparison:
    wanted = None if columns is None else editing.strings(columns, "columns")
    return comparing.compare(answers_of(backend, task_id, only_fields), other, wanted)


def compare_with_known(
    backend: Backend,
    task_id: int,
    other: Any,
    key_column: str | None,
    columns: Iterable[str] | None,
    only_fields: bool = False,
) -> Comparison:
    found = compare(backend, task_id, known.read(other, key_column), columns, only_fields)
    if key_column is None and found.extra and len(found.missing) == next(iter(found.columns.values())).total:
        keys = f"the task has keys such as {found.extra[0]!r:.60}, and the other side such as {found.missing[0]!r:.60}"
        raise InvalidInput(f"no key is on both sides: {keys}; name the key column", "key_column")
    return found


def changes(backend: Backend, task_id: int, first_id: int, at: Iterable[int]) -> Sequence[Difference]:
    """How the items at these positions differ from those with the same keys in another task. It reads no others."""
    ours = [each for position in at for each in _at(backend, task_id, position) if each.state == "succeeded"]
    found = positions(backend.db, first_id, [each.key for each in ours])
    theirs = [each for position in found.values() for each in _at(backend, first_id, position)]
    try:
        return comparing.compare(comparing.of_records(ours, True), comparing.of_records(theirs, True)).differences
    except InvalidInput:  # They share no answer.
        return []


def record(backend: Backend, task_id: int, key: str) -> ItemRecord:
    for found in _at(backend, task_id, editing.position_of(backend, task_id, key), with_data=True):
        return found
    raise no_such_task(str(task_id))


def correct(backend: Backend, task_id: int, key: str, values: Mapping[str, Any]) -> None:
    if not (isinstance(values, Mapping) and values and all(isinstance(name, str) for name in values)):
        raise InvalidInput("values must be a dict of columns and their values; uncorrect takes them back", "values")
    given, position = loads(_encoded(dict(values))), editing.position_of(backend, task_id, key)
    _check_columns(backend, task_id, position, list(given))
    _change(backend, task_id, position, lambda old: old | given, f"corrected {_listed(given)} of the item {key!r}")


def uncorrect(backend: Backend, task_id: int, key: str, columns: Iterable[str] | None) -> None:
    names = None if columns is None else editing.strings(columns, "columns")

    def without(old: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in old.items() if names is not None and name not in names}

    line = f"took back the correction of {'' if names is None else f'{_listed(names)} of '}the item {key!r}"
    _change(backend, task_id, editing.position_of(backend, task_id, key), without, line)


def _at(backend: Backend, task_id: int, position: int, *, with_data: bool = False) -> list[ItemRecord]:
    return items.page(backend.db, task_id, state=None, after=position - 1, limit=1, with_data=with_data)


def _check_columns(backend: Backend, task_id: int, position: int, names: list[str]) -> None:
    """A misspelt name would make a new column, and leave the wrong value standing."""
    seen: dict[str, Any] = {}
    own = _at(backend, task_id, position)
    for each in chain(own, polling.records(backend, task_id, ItemState.SUCCEEDED, with_data=False)):
        seen |= dict.fromkeys(answers.columns_of(each.result))
        if all(name in seen for name in names):
            return
    if seen:  # Until an item has a result, nothing says what the columns are.
        unknown = _listed(name for name in names if name not in seen)
        raise InvalidInput(f"no result of task {task_id} has the column {unknown}; they have {_listed(seen)}", "values")


def _change(
    backend: Backend, task_id: int, position: int, change: Callable[[dict[str, Any]], dict[str, Any]], line: str
) -> None:
    """Two people who correct one item at once both have their say."""
    version = None
    while before := corrections.read(backend.db, task_id, position):
        if version not in (None, before.version):
            raise Conflict("the item's data was replaced meanwhile, so its correction was not changed")
        version, values = before.version, change(loads(before.correction or "{}"))
        after = _encoded(values) if values else None
        if after == before.correction or corrections.replace(
            backend.db, task_id, position, before, after, fitted(line)
        ):
            return
    raise no_such_task(str(task_id))


def _encoded(values: dict[str, Any]) -> str:
    try:
        return encode(values, CORRECTION_LIMIT, "the item's correction")
    except InvalidInput as error:
        raise InvalidInput(str(error), "values") from None


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(map(repr, names)):.300}"
