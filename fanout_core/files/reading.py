"""A file of items: choose its format, read its rows, and check each one."""

import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from pathlib import Path, PurePath
from typing import IO, Any

from fanout_core.files.csv_input import read_cells, read_csv
from fanout_core.files.json_input import read_json_array, read_json_lines
from fanout_core.files.recognising import format_of_text
from fanout_core.files.references import is_reference, read_references
from fanout_core.files.selection import Selection
from fanout_core.files.text import BadRow, Line, Row, decode, quoted, read_lines
from fanout_core.files.xlsx_input import read_xlsx
from fanout_core.model.encoding import DATA_LIMIT, check_key, encode
from fanout_core.model.errors import InvalidInput
from fanout_core.model.paths import home_expanded
from fanout_core.model.values import Item

INPUT_FORMATS = ("csv", "tsv", "json", "jsonl", "xlsx", "lines", "cells", "references")

_ENDINGS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
} | dict.fromkeys((".ris", ".nbib", ".bib", ".bibtex", ".enw", ".ciw"), "references")
# Taken for plain lines, these would give nonsense or a misleading complaint about their encoding.
_UNREAD = {".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".gz", ".zip", ".pdf", ".docx", ".xml", ".yaml", ".yml"}
_READERS: dict[str, Callable[[Iterator[Line]], Iterator[Row]]] = {
    "json": read_json_array,
    "jsonl": read_json_lines,
    "references": read_references,
    "lines": read_lines,
}
_ROWS_BETWEEN_CHECKS = 1000


@dataclass(frozen=True)
class FileItem(Item):
    """An item that knows where it was read: `origin` is such as "papers.csv, line 7"."""

    origin: str = field(default="", compare=False)


def read_items(
    source: Path | str | IO[bytes],
    *,
    key_column: str | None = None,
    encoding: str | None = None,
    format: str | None = None,
    sheet: str | None = None,
    rows: str | None = None,
    name: str | None = None,
    check: Callable[[], object] | None = None,
) -> Iterator[FileItem]:
    """Stream the items of a path, of standard input ("-"), or of a binary file called `name`, which is left open.

    `rows`, such as "3,5-90", are the lines of a table to read, of which the first names the columns.
    A fault raises InvalidInput with the file's name and line, possibly after items have been yielded, and as late
    as the end: act on none until all are read. `check` is called now and then, and may raise to end the reading.
    """
    check = check or (lambda: None)
    with ExitStack() as stack:
        if isinstance(source, Path | str):
            name = name or ("standard input" if str(source) == "-" else str(source))
        name = name or "the upload"
        shown = name if name.isprintable() else repr(name)
        try:
            stream = _open(source, stack)
            ending = PurePath(name).suffix.lower()
            format = _named_format(format, ending)
            selection = Selection.parse(rows)
            if format == "xlsx":
                found = read_xlsx(stream, sheet, selection, check)
            elif sheet is not None:
                raise InvalidInput("--sheet is for xlsx files only", "sheet")
            else:
                found = _read_text(decode(stream, encoding), format, ending, selection)
            for count, (line, data) in enumerate(found, 1):
                if count % _ROWS_BETWEEN_CHECKS == 0:
                    check()
                yield FileItem(_checked_key(line, data, key_column), data, origin=f"{shown}, line {line}")
        except BadRow as error:
            raise InvalidInput(f"{shown}, line {error.line}: {error}", "items") from None
        except InvalidInput as error:
            raise InvalidInput(f"{shown}: {error}", error.field or "items") from error.__cause__
        except OSError as error:
            raise InvalidInput(f"cannot read {shown}: {error.strerror or error}", "items") from None


def _open(source: Path | str | IO[bytes], stack: ExitStack) -> IO[bytes]:
    if not isinstance(source, Path | str):
        return source
    return sys.stdin.buffer if str(source) == "-" else stack.enter_context(home_expanded(str(source)).open("rb"))


def _named_format(format: str | None, ending: str) -> str | None:
    if format is not None:
        if format.lower() not in INPUT_FORMATS:
            raise InvalidInput(f"unknown format {quoted(format)}; use one of {', '.join(INPUT_FORMATS)}", "format")
        return format.lower()
    if ending in _UNREAD:
        raise InvalidInput(
            f"items cannot be read from a {ending} file; save it as CSV, xlsx or JSON, or export references as RIS"
        )
    return _ENDINGS.get(ending)


def _read_text(pieces: Iterator[Line], format: str | None, ending: str, rows: Selection) -> Iterator[Row]:
    pieces = dropwhile(lambda piece: not piece[1].strip(), pieces)
    number, first = next(pieces, (1, ""))
    pieces = chain([(number, first)], pieces)
    if format != "lines" and first.startswith("```"):
        raise BadRow(number, "the file starts with a Markdown fence; delete the ``` lines")
    if format is None:
        format, pieces = format_of_text(first, pieces, ending)
    elif format in ("csv", "tsv", "cells") and is_reference(first):
        format = "references"
    match format:
        case "csv" | "tsv":
            return read_csv(pieces, rows, tabs=format == "tsv")
        case "cells":
            return read_cells(pieces, rows)
    if rows.ranges:
        raise InvalidInput("--rows is for tables only; if this is one, give --format csv", "rows")
    return _READERS[format](pieces)


def _checked_key(line: int, data: Any, column: str | None) -> str | None:
    """Check a row against the limits on an item, and return its key."""
    try:
        encode(data, DATA_LIMIT, "the item's data")
        if column is None:
            return None
        key = _key_in(data, column)
        check_key(key)
    except InvalidInput as error:
        raise BadRow(line, str(error)) from None
    return key


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _key_in(data: Any, column: str) -> str:
    if not isinstance(data, dict):
        raise InvalidInput(f"the item is not a row or an object, so it has no key column {quoted(column)}")
    matches = [column] if column in data else [name for name in data if _folded(name) == _folded(column)]
    if len(matches) != 1:
        names = ", ".join(quoted(name) for name in islice(data, 12)) + (", ..." if len(data) > 12 else "")
        raise InvalidInput(f"no key column {quoted(column)}; the row has {names or 'no fields'}")
    key = data[matches[0]]
    if key is None or key == "":
        raise InvalidInput(f"the key column {quoted(column)} is empty")
    if type(key) not in (str, int):
        raise InvalidInput(f"the key column {quoted(column)} holds {quoted(key)}; a key is text or a whole number")
    return str(key)
