"""Item records as a table: the columns of all rows together, and cells that a spreadsheet can hold."""

import pickle
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from typing import IO, Any

from fanout_core.files.layout import (
    COLUMN_LIMIT,
    NAME_LIMIT,
    OTHER_FIELDS,
    SINGLE,
    SPREAD,
    Layout,
    Source,
    parts_of,
    writable,
)
from fanout_core.model.encoding import dumps
from fanout_core.model.values import ItemRecord

# Excel's limits: UTF-16 units in a cell, and rows below the header.
CELL_LIMIT = 32_767
ROW_LIMIT = 1_048_575

Cell = str | int | float | bool | Decimal | date


def too_long(text: str) -> bool:
    """Whether `text` is more than a spreadsheet's cell holds."""
    return len(text) > CELL_LIMIT // 2 and len(text.encode("utf-16-le")) > 2 * CELL_LIMIT


def to_cell(value: Any) -> Cell:
    if isinstance(value, int | float | Decimal | date):
        return value
    return writable(value if isinstance(value, str) else dumps(value))


class Table:
    """Records kept in the file `spool` until every column is known.

    Reading them twice instead would miss the fields of items that a running task finishes in between.
    """

    def __init__(self, records: Iterable[ItemRecord], spool: IO[bytes]) -> None:
        self._spool = spool
        self._layout = Layout()
        self._overflowing = 0
        self._first_long = ""
        self.long_cells = 0
        self.row_count = 0
        for record in records:
            pickle.dump(self._flatten(record), spool)
            self.row_count += 1
        self.header = list(self._layout.headings().values())
        self._places = self._layout.places()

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
        values: dict[Source, Any] = {}
        others: dict[str, dict[str, Any]] = {}
        for part, whole in zip(SINGLE + SPREAD, parts_of(record), strict=True):
            if part in SINGLE or not isinstance(whole, dict):
                values[part, None] = whole
                continue
            for name, value in whole.items():
                if self._layout.has_column(part, name):
                    values[part, name] = value
                else:
                    others.setdefault(part, {})[name] = value
        if others:
            values[OTHER_FIELDS, None] = others
            self._overflowing += 1
        cells = [(self._layout.number(source), to_cell(value)) for source, value in values.items() if value is not None]
        if long_cells := sum(isinstance(cell, str) and too_long(cell) for _, cell in cells):
            self.long_cells += long_cells
            self._first_long = self._first_long or repr(record.key)
        return cells
