"""A workbook that a job lays out by itself."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Any

from fanout_core.files.columns import CELL_LIMIT, Cell, to_cell, too_long
from fanout_core.files.layout import COLUMN_LIMIT, writable
from fanout_core.model.errors import InvalidInput
from fanout_core.model.values import ItemRecord, TaskStatus

Rows = Iterable[tuple[str, Mapping[str, Any]]]
Layout = Callable[[Iterable[ItemRecord]], Rows]


@dataclass(frozen=True)
class Export:
    """What a job's `workbook` function gets. `items` can be read once, and has only those in `state`, if that is set.

    `skipped` has the names of the task's uploaded files that are of no kind that the job takes.
    """

    status: TaskStatus
    items: Iterable[ItemRecord]
    state: str | None = None
    skipped: Sequence[str] = ()


class Sheet:
    """Rows kept in the file `spool` until every column is known. `lengths` has each column's longest text."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._places: dict[str, int] = {}
        self.header: list[str] = []
        self.lengths: list[int] = []
        self.row_count = self.long_cells = 0

    def add(self, row: Mapping[str, Any]) -> None:
        cells = {}
        for heading, value in row.items():
            place = self._place(heading)
            if value is not None:
                cells[place] = cell = to_cell(value)
                self.lengths[place] = max(self.lengths[place], len(str(cell)))
                self.long_cells += isinstance(cell, str) and too_long(cell)
        if cells:
            pickle.dump(cells, self._spool)
            self.row_count += 1

    def rows(self) -> Iterator[dict[int, Cell]]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self.row_count))

    def _place(self, heading: str) -> int:
        if heading not in self._places:
            if len(self.header) == COLUMN_LIMIT:
                raise InvalidInput(f"the job's workbook has a sheet with more than {COLUMN_LIMIT:,} columns")
            self._places[heading] = len(self.header)
            self.header.append(writable(str(heading)))
            self.lengths.append(0)
        return self._places[heading]


def gather(rows: Rows, spools: ExitStack, warnings: list[str]) -> dict[str, Sheet]:
    """The sheets in the order of their first rows."""
    sheets: dict[str, Sheet] = {}
    for name, row in rows:
        if name not in sheets:
            sheets[name] = Sheet(spools.enter_context(TemporaryFile()))  # noqa: SIM115
        sheets[name].add(row)
    warnings += [
        f"{sheet.long_cells:,} of the values on the sheet {name!r} passed the {CELL_LIMIT:,} characters of a cell; "
        "they are cut and marked here, and whole in JSON Lines or CSV"
        for name, sheet in sheets.items()
        if sheet.long_cells
    ]
    return sheets
