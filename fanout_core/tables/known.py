"""Known answers, from a file, a frame or a list of rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fanout_core import files
from fanout_core.model import frames
from fanout_core.model.encoding import DATA_LIMIT, check_key, encode, loads
from fanout_core.model.errors import InvalidInput
from fanout_core.model.values import Item
from fanout_core.tables.agreement import unguarded
from fanout_core.tables.comparing import Answers, answers_of

_KEY = "key"
_EXPORTED = {_KEY, "data", "state", "result", "error", "attempts"}  # What a line of JSON Lines has.


def read(other: Any, key_column: str | None) -> Iterator[Answers]:
    """With no `key_column`, a column `key` gives the keys. Failing that, they are those that submitting would give.

    Items that have keys keep them.
    """
    if isinstance(other, str | os.PathLike):
        other = files.read_items(os.fspath(other), key_column=key_column)
    elif frames.is_frame(other):
        other = frames.Frame(other, key_column or (_KEY if _KEY in frames.Frame(other).columns else None))
    elif isinstance(other, bytes | Mapping) or not isinstance(other, Iterable):
        kinds = "a task, a frame, a file's path or a list of rows"
        raise InvalidInput(f"compare takes {kinds}, not {type(other).__name__}", "other")
    for position, row in enumerate(other):
        key, data = _parts(row, key_column, position)
        if not isinstance(data, dict):
            yield answers_of(key, "succeeded", data, {})
        elif data.keys() >= _EXPORTED and isinstance(correction := data.get("correction", {}), dict):
            yield answers_of(key, str(data["state"]), data["result"], correction)
        else:
            used = (key_column or _KEY).casefold()
            yield Answers(key, {name: value for name, value in data.items() if name.casefold() != used})


def _parts(row: Any, key_column: str | None, position: int) -> tuple[str, Any]:
    key, data = (row.key, row.data) if isinstance(row, Item | frames.EncodedItem) else (None, row)
    if not isinstance(row, files.FileItem):
        data = loads(data if isinstance(row, frames.EncodedItem) else encode(data, DATA_LIMIT, f"row {position}"))
    if key is None and (key_column or (isinstance(data, dict) and _KEY in data)):
        key = frames.with_key(data, key_column or _KEY, position).key
    if key is None:
        return str(position), data
    return unguarded(key) if isinstance(row, files.FileItem) else check_key(key), data
