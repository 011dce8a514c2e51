"""One sheet of a workbook, with its cells as JSON values."""

import datetime
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from fanout_core.files import bounded, merged
from fanout_core.files.extra import require_xlsx
from fanout_core.files.selection import Selection
from fanout_core.files.table import read_table
from fanout_core.files.text import ROW_LIMIT, TOO_LARGE, BadRow, Row, quoted
from fanout_core.model.errors import InvalidInput

# Bytes after unpacking. Sheets are streamed, but the other parts, the shared text above all, are held in memory.
SHEETS_LIMIT = 2048 * 2**20
SHARED_LIMIT = 256 * 2**20
# Rows in which a sheet shows its width, even below a title.
SAMPLE_ROWS = 20
# The most that a spreadsheet has. openpyxl makes an empty row for every number that a file skips.
LAST_ROW = 2**20

# A control character, or the underscore that starts text which only looks like such an escape.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_")
_ZERO_PADDED = re.compile(r"00+")


def read_xlsx(stream: IO[bytes], sheet: str | None, rows: Selection, check: Callable[[], object]) -> Iterator[Row]:
    """Yield an object for each row of the named sheet, or of the first that holds anything."""
    require_xlsx("openpyxl")
    with tempfile.NamedTemporaryFile(prefix="fanout-") as copy:
        if stream.seekable():
            stream.seek(0)
        shutil.copyfileobj(stream, copy)
        copy.flush()
        with _damage_named():
            _check_size(copy)
        # A small workbook can unpack into a cell or a row of any size, which openpyxl would hold whole.
        yield from bounded.stream(_parse, copy.name, sheet, rows, check=check)


def _parse(path: str, sheet: str | None, rows: Selection) -> Iterator[Row]:
    with Path(path).open("rb") as stream, ExitStack() as stack, _damage_named():
        chosen = _choose_sheet(_open(stream, stack, values=True), sheet)
        cells = merged.spread(_rows(chosen, _Formulas(stream, stack, chosen.title), rows), merged.ranges(chosen))
        for line, row in read_table(cells, rows, ragged=True):
            yield line, {name: merged.shown(cell) for name, cell in row.items()}


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except (BadRow, InvalidInput, MemoryError):
        raise
    except Exception as error:  # A damaged workbook surfaces as almost any type, from zip, XML or openpyxl.
        raise InvalidInput(
            f"not a readable xlsx workbook ({quoted(str(error))}); save it again as .xlsx, with no password"
        ) from error


def _check_size(stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream) as archive:
        parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
    sheets = sum(part.file_size for part in parts if part.filename.startswith("xl/worksheets/"))
    if sheets > SHEETS_LIMIT or sum(part.file_size for part in parts) - sheets > SHARED_LIMIT:
        raise InvalidInput(
            f"the workbook unpacks to more than {SHEETS_LIMIT >> 20} MiB of sheets or {SHARED_LIMIT >> 20} MiB "
            "of shared text; save it as CSV"
        )


def _open(stream: IO[bytes], stack: ExitStack, *, values: bool) -> Any:
    from openpyxl.reader.excel import ExcelReader

    reader: Any = ExcelReader(stream, read_only=True, data_only=values, keep_links=False)
    reader.read_strings = lambda: reader.shared_strings.extend(_shared_text(reader))
    reader.read()
    book = stack.enter_context(closing(reader.wb))
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would drop rows in silence.
    return book


def _shared_text(reader: Any) -> Iterator[str]:
    """With its escapes, like text inside a cell. openpyxl's own reading undoes some, and the rest is then ambiguous."""
    from openpyxl.cell.text import Text
    from openpyxl.xml import constants, functions

    if (part := reader.package.find(constants.SHARED_STRINGS)) is not None:
        with reader.archive.open(part.PartName[1:]) as source:
            for _, node in functions.iterparse(source):
                if node.tag == f"{{{constants.SHEET_MAIN_NS}}}si":
                    text: Any = Text.from_tree(node)
                    yield text.content
                    node.clear()
                    if len(reader.shared_strings) % 10_000 == 0:
                        bounded.allow()


def _numbered(sheet: Any, *, values_only: bool = False) -> Iterator[tuple[int, Any]]:
    for number, row in enumerate(sheet.iter_rows(values_only=values_only), 1):
        if number > LAST_ROW:
            raise InvalidInput(f"the sheet {quoted(sheet.title)} has a row beyond {LAST_ROW:,}, a spreadsheet's last")
        yield number, row


def _width(sheet: Any) -> int:
    counts = (sum(value is not None for value in row) for _, row in _numbered(sheet, values_only=True))
    return max(islice(filter(None, counts), SAMPLE_ROWS), default=0)


def _choose_sheet(book: Any, name: str | None) -> Any:
    titles = ", ".join(quoted(sheet.title) for sheet in book.worksheets)
    if name is not None:
        for sheet in book.worksheets:
            if sheet.title.casefold() == name.casefold():
                return sheet
        raise InvalidInput(f"no sheet is named {quoted(name)}; there are {titles}", "sheet")
    widths = {sheet: _width(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    first = next((sheet for sheet in widths if widths[sheet]), book.worksheets[0])
    if widths.get(first, 0) < max(widths.values(), default=0):
        raise InvalidInput(f"a later sheet has more columns than the first; give --sheet, one of {titles}", "sheet")
    return first


class _Formulas:
    """Tells an empty cell from a formula with no saved value. That takes a second reading, begun only if needed."""

    def __init__(self, stream: IO[bytes], stack: ExitStack, title: str) -> None:
        def rows() -> Iterator[Any]:
            yield from _open(stream, stack, values=False)[title].iter_rows()

        self.rows = rows()
        self.number = 0
        self.row: Any = ()

    def holds(self, cell: Any) -> bool:
        while self.number < cell.row:
            self.number, self.row = self.number + 1, next(self.rows)
            if self.number % 1000 == 0:
                bounded.allow()
        return bool(self.row[cell.column - 1].data_type == "f")


def _rows(sheet: Any, formulas: _Formulas, wanted: Selection) -> Iterator[tuple[int, list[Any]]]:
    for number, cells in _numbered(sheet):
        try:
            values = [_value(cell, formulas) for cell in cells]
        except BadRow:
            if number in wanted:
                raise
            values = []
        if sum(len(value) for value in values if isinstance(value, str)) > ROW_LIMIT:
            raise BadRow(number, TOO_LARGE)
        yield number, values


def _value(cell: Any, formulas: _Formulas) -> Any:
    value = cell.value
    if value is None:
        if cell.data_type == "n" and hasattr(cell, "row") and formulas.holds(cell):
            cause = "is a formula with no saved value; open the workbook in a spreadsheet and save it"
            raise BadRow(cell.row, f"cell {cell.coordinate} {cause}")
        return ""
    if cell.data_type == "e" or (isinstance(value, float) and not math.isfinite(value)):
        raise BadRow(cell.row, f"cell {cell.coordinate} holds the error {quoted(value)}; mend it or empty it")
    if isinstance(value, str):
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime):
        date_only = value.time() == datetime.time() and "h" not in cell.number_format.lower()
        return (value.date() if date_only else value).isoformat()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        seconds = f"{abs(value.total_seconds()):.3f}".rstrip("0").rstrip(".")
        return f"{'-' if value.days < 0 else ''}PT{seconds}S"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is int and _ZERO_PADDED.fullmatch(cell.number_format):
        return str(value).zfill(len(cell.number_format))  # A code such as 007, as the sheet shows it.
    return value
