"""The rows of a pandas, Polars or Arrow table as items. Narwhals is imported only once such a table is met."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from fanout_core.model.encoding import DATA_LIMIT, check_key, dumps, encode
from fanout_core.model.errors import InvalidInput
from fanout_core.model.values import Item

# A column's type: its name in Narwhals, and for a time its unit and its zone.
ColumnTypes = dict[str, list[str | None]]

_SLICE_ROWS = 5000
_SLICE_CHARACTERS = 4_000_000
_HELD_AS_OBJECTS: dict[type, str] = {date: "Date", time: "Time", Decimal: "Decimal"}
_AS_JSON: dict[type, Any] = {str: encode_basestring, int: repr, float: repr, bool: {True: "true", False: "false"}.get}


class Table(Protocol):
    @property
    def columns(self) -> Any: ...


Items = Iterable[Any] | Table


class EncodedItem(NamedTuple):
    """An item whose key has been checked, and whose data is JSON within the limits."""

    key: str | None
    data: str


class Frame:
    """A table's rows. They are encoded a column at a time, which is quicker than making a dict of each."""

    def __init__(self, native: Any, key_column: str | None = None) -> None:
        import narwhals as nw

        self._index = None
        if "pandas" in sys.modules and isinstance(native, sys.modules["pandas"].DataFrame):
            native = self._take_index(native, key_column)
        elif "pyarrow" in sys.modules and isinstance(native, sys.modules["pyarrow"].RecordBatch):
            native = sys.modules["pyarrow"].table(native)
        try:
            table = nw.from_native(native)
            self._table = table.collect() if isinstance(table, nw.LazyFrame) else table
        except (TypeError, nw.exceptions.DuplicateError) as error:
            raise InvalidInput(f"the table cannot be read: {' '.join(str(error).split()):.300}", "items") from None
        self.columns: list[str] = self._table.columns
        if key_column is not None and key_column not in self.columns:
            raise _no_column(key_column, self.columns)
        self._key_column = key_column

    @property
    def types(self) -> ColumnTypes:
        return {
            name: [self._type_name(name, kind), getattr(kind, "time_unit", None), getattr(kind, "time_zone", None)]
            for name, kind in self._table.schema.items()
        }

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[EncodedItem]:
        shape = "{" + ",".join(f"{dumps(name).replace('%', '%%')}:%s" for name in self.columns) + "}"
        start, count = 0, 8
        while start < len(self):
            part = self._table[start : start + count]
            columns = {name: _values(part[name]) for name in self.columns}
            cells = [_cells(name, values, start) for name, values in columns.items()]
            rows = list(map(shape.__mod__, zip(*cells, strict=True))) if cells else [shape] * len(part)
            for place, row in enumerate(rows):
                if not row.isascii() or len(row) > DATA_LIMIT:
                    rows[place] = _fitting(row, start + place)
            yield from map(EncodedItem._make, zip(self._keys(columns, start, len(rows)), rows, strict=True))
            start += len(rows)
            count = min(_SLICE_ROWS, 4 * count, 1 + _SLICE_CHARACTERS * len(rows) // sum(map(len, rows)))

    def _type_name(self, column: str, kind: object) -> str:
        """pandas has no type for dates, times and decimals, so their values have to say."""
        if (name := type(kind).__name__) != "Object":
            return name
        kinds = set(map(type, self._table[column].drop_nulls().to_list()))
        return _HELD_AS_OBJECTS.get(kinds.pop(), name) if len(kinds) == 1 else name

    def _take_index(self, native: Any, key_column: str | None) -> Any:
        """A named index becomes columns, unless the keys say all that it does."""
        index = native.index
        if key_column is None and index.is_unique:
            self._index = index
        if self._index is None or index.nlevels > 1:
            levels = [name for name in index.names if name is not None and name not in native.columns]
            native = native.reset_index(levels) if levels else native
        return (
            native
            if all(type(name) is str for name in native.columns)
            else native.set_axis([str(name) for name in native.columns], axis="columns")
        )

    def _keys(self, columns: dict[str, list[Any]], start: int, count: int) -> list[str] | list[None]:
        if self._key_column is not None:
            values, where = columns[self._key_column], f"the key column {self._key_column!r}"
        elif self._index is not None:
            values, where = self._index[start : start + count].tolist(), "the index"
        else:
            return [None] * count
        if set(map(type, values)) == {int}:
            return list(map(str, values))
        return [_key(value, where, row) for row, value in enumerate(values, start)]


def is_frame(items: object) -> bool:
    return hasattr(type(items), "columns") and any(
        kind.__module__.partition(".")[0] in ("pandas", "polars", "pyarrow") for kind in type(items).__mro__
    )


def keyed(items: Any, key_column: str | None = None) -> Any:
    """A table as a Frame, and other rows with the keys in their `key_column`. Anything else stays as it is."""
    if is_frame(items):
        return Frame(items, key_column)
    if key_column is None:
        return items
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidInput(f"key_column needs a table or a list of dicts, not {type(items).__name__}", "key_column")
    return (with_key(item.data if isinstance(item, Item) else item, key_column, row) for row, item in enumerate(items))


def with_key(data: Any, column: str, row: int) -> Item:
    if not isinstance(data, Mapping):
        raise InvalidInput(f"row {row} is not a dict, so it has no key column {column!r}", "key_column")
    if column not in data:
        raise _no_column(column, data, f"row {row}")
    return Item(_key(data[column], f"the key column {column!r}", row), data)


def _no_column(column: str, names: Iterable[object], owner: str = "the table") -> InvalidInput:
    return InvalidInput(f"no key column {column!r:.60}; {owner} has {', '.join(map(repr, names)):.300}", "key_column")


def _key(value: Any, where: str, row: int) -> str:
    if type(value) is not str:
        value = _plain(value)
    if isinstance(value, list):  # The levels of an index.
        return check_key("/".join(_key(level, where, row) for level in value))
    if isinstance(value, float):  # Whole numbers become floats in a column that has had a gap.
        value = int(value) if value.is_integer() else repr(value)
    if value is None or value == "":
        raise InvalidInput(f"row {row}: {where} is empty", "items")
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidInput(f"row {row}: {where} holds {value!r:.60}; a key is text, a number or a date", "items")
    return check_key(str(value))


def _values(column: Any) -> list[Any]:
    values: list[Any] = column.to_list()
    if column.null_count():
        return [None if gap else value for value, gap in zip(values, column.is_null().to_list(), strict=True)]
    return values


def _cells(name: str, values: list[Any], start: int) -> list[str]:
    kinds = set(map(type, values))
    filled = kinds - {type(None)}
    if len(filled) == 1 and (as_json := _AS_JSON.get(*filled)):
        cells = list(map(as_json, values)) if kinds == filled else ["null" if v is None else as_json(v) for v in values]
        if float not in filled or {"nan", "inf", "-inf"}.isdisjoint(cells):
            return cells
    return [_cell(value, name, row) for row, value in enumerate(values, start)]


def _cell(value: Any, name: str, row: int) -> str:
    try:
        return encode([_plain(value)], DATA_LIMIT, "its data")[1:-1]  # The list stands for the row's level of nesting.
    except (InvalidInput, RecursionError) as error:
        raise InvalidInput(f"row {row}, column {name!r}: {str(error).replace('[0] is', 'it is')}", "items") from None


def _plain(value: Any) -> Any:
    """A cell with None for each library's missing values, at any depth."""
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if library == "pandas" and kind in ("NAType", "NaTType"):
        return None
    if library == "pandas" and kind in ("Period", "Interval"):
        return str(value)
    if library == "numpy" and value.dtype.kind != "M":
        value = value.tolist()
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _fitting(text: str, row: int) -> str:
    encoded = text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.
    if len(encoded) > DATA_LIMIT:
        size = f"{len(encoded):,} bytes as JSON, over the limit of {DATA_LIMIT:,}"
        raise InvalidInput(f"row {row}: its data is {size}", "items")
    return encoded.decode()
