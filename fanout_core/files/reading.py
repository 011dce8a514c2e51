"""A file of items: choose its format, read its rows, and check each one."""

import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from pathlib import Path, PurePath
from typing import IO, Any

from fanout_core.files.csv_input import SAMPLE_LINES, SEPARATORS, looks_like_table, read_cells, read_csv
from fanout_core.files.json_input import read_json_array, read_json_lines
from fanout_core.files.text import BadRow, Line, Row, decode, quoted, read_lines
from fanout_core.files.xlsx_input import read_xlsx
from fanout_core.model.encoding import DATA_LIMIT, check_key, encode
from fanout_core.model.errors import InvalidInput
from fanout_core.model.paths import home_expanded
from fanout_core.model.values import Item

INPUT_FORMATS = ("csv", "tsv", "json", "jsonl", "xlsx", "lines", "cells")

_ENDINGS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
# Taken for plain lines, these would give nonsense or a misleading complaint about their encoding.
_UNREAD = {".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".gz", ".zip", ".pdf", ".docx", ".xml", ".yaml", ".yml"}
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
    name: str | None = None,
    check: Callable[[], object] | None = None,
) -> Iterator[FileItem]:
    """Stream the items of a path, of standard input ("-"), or of a binary file called `name`, which is left open.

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
            if format == "xlsx":
                rows = read_xlsx(stream, sheet, check)
            elif sheet is not None:
                raise InvalidInput("--sheet is for xlsx files only", "sheet")
            else:
                rows = _read_text(stack.enter_context(closing(decode(stream, encoding or "utf-8"))), format, ending)
            for count, (line, data) in enumerate(rows, 1):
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
        raise InvalidInput(f"items cannot be read from a {ending} file; use CSV, TSV, JSON, JSON Lines, xlsx or lines")
    return _ENDINGS.get(ending)


def _read_text(pieces: Iterator[Line], format: str | None, ending: str) -> Iterator[Row]:
    pieces = dropwhile(lambda piece: not piece[1].strip(), pieces)
    sample = list(islice(pieces, 1 if format else SAMPLE_LINES))
    if sample and format != "lines" and sample[0][1].startswith("```"):
        raise BadRow(sample[0][0], "the file starts with a Markdown fence; delete the ``` lines")
    pieces = chain(sample, pieces)
    match format or _format_of_text(sample, ending):
        case "csv":
            return read_csv(pieces)
        case "tsv":
            return read_csv(pieces, tabs=True)
        case "cells":
            return read_cells(pieces)
        case "json":
            return read_json_array(pieces)
        case "jsonl":
            return read_json_lines(pieces)
        case _:
            return read_lines(pieces)


def _format_of_text(sample: list[Line], ending: str) -> str:
    opening = sample[0][1].lstrip()[0] if sample and ending != ".txt" else ""
    if opening in ("[", "{"):
        return "json" if opening == "[" else "jsonl"
    # Excel saves tab-separated text as .txt. Commas in such a file are punctuation.
    if looks_like_table(sample, "\t" if ending == ".txt" else SEPARATORS):
        raise BadRow(sample[0][0], "this may be a table; give --format csv, or --format lines for one item a line")
    return "jsonl" if opening == '"' else "lines"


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
