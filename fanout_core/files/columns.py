"""Item records as a table: the columns of all rows together, and cells that a spreadsheet can hold."""

import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import IO, Any

from fanout_core.model.encoding import dumps
from fanout_core.model.values import ItemRecord

# Excel's limits: UTF-16 units in a cell, rows below the header, and columns.
CELL_LIMIT = 32_767
ROW_LIMIT = 1_048_575
COLUMN_LIMIT = 16_384
# A longer field name is content rather than a heading, and the names are all held in memory.
NAME_LIMIT = 255

OTHER_FIELDS = "other_fields"
NOTE = "export_note"
# An object under this name in a result gives a column for each of its entries.
OWN_COLUMNS = "_columns"
_OWN = ("key", "state", "error", "attempts", OTHER_FIELDS, NOTE)
# What XML or UTF-8 cannot hold, and what stops CSV readers. Tabs and line ends are fine.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Cell = str | int | float | bool | Decimal | date
# Where a column comes from: a part of the record, and a field of it (None for a value that is not an object).
_Source = tuple[str, str | None]


def too_long(text: str) -> bool:
    """Whether `text` is more than a spreadsheet's cell holds."""
    return len(text) > CELL_LIMIT // 2 and len(text.encode("utf-16-le")) > 2 * CELL_LIMIT


def _writable(text: str) -> str:
    return _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _cell(value: Any) -> Cell:
    if isinstance(value, int | float | Decimal | date):
        return value
    return _writable(value if isinstance(value, str) else dumps(value))


def _dated(value: Any) -> Any:
    # Spreadsheets have no dates before 1900, and disagree about its first two months.
    if isinstance(value, str) and re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", value) and value >= "1900-03":
        with suppress(ValueError):
            return date.fromisoformat(value)
    return value


class Table:
    """Records kept in the file `spool` until every column is known.

    Reading them twice instead would miss the fields of items that a running task finishes in between.
    """

    def __init__(self, records: Iterable[ItemRecord], spool: IO[bytes]) -> None:
        self._spool = spool
        self._sources: dict[_Source, int] = {}
        self._overflowing = 0
        self._first_long = ""
        self.long_cells = 0
        self.row_count = 0
        for record in records:
            pickle.dump(self._flatten(record), spool)
            self.row_count += 1
        names = self._names()
        self.header = list(names.values())
        self._places = {self._sources[source]: place for place, source in enumerate(names) if source in self._sources}

    def rows(self) -> Iterator[dict[int, Cell]]:
        """Each row's filled cells, by their place in `header`."""
        self._spool.seek(0)
        for _ in range(self.row_count):
            yield {self._places[number]: cell for number, cell in pickle.load(self._spool)}

    def warnings(self, long_cells_are: str) -> list[str]:
        """What did not fit. `long_cells_are` tells what the format does with a value that is too long."""
        found = []
        if self.long_cells:
            found.append(
                f"{self.long_cells:,} of the values passed the {CELL_LIMIT:,} characters of a spreadsheet's cell, "
                f"first in item {self._first_long}; they are {long_cells_are}"
            )
        if self._overflowing:
            found.append(
                f"{self._overflowing:,} of the rows had fields past a sheet's {COLUMN_LIMIT:,} columns, or with names "
                f"over {NAME_LIMIT} characters; they are in the column {OTHER_FIELDS}, as JSON"
            )
        return found

    def _flatten(self, record: ItemRecord) -> list[tuple[int, Cell]]:
        values: dict[_Source, Any] = {
            ("key", None): record.key,
            ("state", None): str(record.state),
            ("error", None): record.error,
            ("attempts", None): record.attempts,
            ("on_item_error", None): record.on_item_error,
            ("previous_result", None): record.previous_result,
        }
        others: dict[str, dict[str | None, Any]] = {}
        result, own = record.result, {}
        if isinstance(result, dict) and isinstance(result.get(OWN_COLUMNS), dict):
            result = dict(result)
            own = result.pop(OWN_COLUMNS)
        for part, whole in (("data", record.data), ("column", own), ("result", result), ("spent", record.spent)):
            if not isinstance(whole, dict):
                values[part, None] = whole
                continue
            for name, value in whole.items():
                if self._has_column(part, name):
                    values[part, name] = _dated(value) if part == "column" else value
                else:
                    others.setdefault(part, {})[name] = value
        if others:
            values[OTHER_FIELDS, None] = others
            self._overflowing += 1
        cells = [(self._number(source), _cell(value)) for source, value in values.items() if value is not None]
        if long_cells := sum(isinstance(cell, str) and too_long(cell) for _, cell in cells):
            self.long_cells += long_cells
            self._first_long = self._first_long or repr(record.key)
        return cells

    def _number(self, source: _Source) -> int:
        return self._sources.setdefault(source, len(self._sources))

    def _has_column(self, part: str, name: str) -> bool:
        if (part, name) in self._sources:
            return True
        # Room is kept for the table's own columns, and for data and results that are not objects.
        if len(name) > NAME_LIMIT or len(self._sources) >= COLUMN_LIMIT - len(_OWN) - 2:
            return False
        self._number((part, name))
        return True

    def _names(self) -> dict[_Source, str]:
        """Headings in their order. Results choose before data, so a result's field keeps its name."""
        taken = {*_OWN, *(part for part, name in self._sources if name is None)}
        parts: dict[str, dict[_Source, str]] = {"spent": {}, "result": {}, "column": {}, "data": {}}
        for part, headings in parts.items():
            for name in [name for owner, name in self._sources if owner == part]:
                heading = part if name is None else f"spent.{name}" if part == "spent" else _writable(name)
                while name is not None and (heading in taken or not heading.strip()):
                    heading = f"{part}.{heading}"
                taken.add(heading)
                headings[part, name] = heading
        last = [
            "error",
            "attempts",
            *(name for name in ("on_item_error", "previous_result", OTHER_FIELDS) if (name, None) in self._sources),
        ]
        first: dict[_Source, str] = {("key", None): "key", ("state", None): "state"}
        return (
            first
            | parts["data"]
            | parts["column"]
            | parts["result"]
            | parts["spent"]
            | {(name, None): name for name in last}
        )
