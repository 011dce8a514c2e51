"""Bytes to numbered lines, and the error that names one of them."""

import io
import re
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

from fanout_core.model.encoding import DATA_LIMIT
from fanout_core.model.errors import InvalidInput

# Characters held for one row. An item within DATA_LIMIT can be six times as long in escapes, and indented besides.
ROW_LIMIT = 16 * DATA_LIMIT
TOO_LARGE = f"the row is too large: an item's data may take {DATA_LIMIT // 1024} KiB"

Line = tuple[int, str]
Row = tuple[int, Any]

_UNDECODED = re.compile("[\udc80-\udcff]")


class BadRow(Exception):
    """A fault at a line of a file whose name the caller adds."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line

    def __reduce__(self) -> tuple[Any, ...]:
        return BadRow, (self.line, str(self))


def decode(stream: IO[bytes], encoding: str) -> Generator[Line, None, None]:
    """Yield numbered lines, each with its "\\n". A line past ROW_LIMIT comes in pieces that share a number."""
    try:
        # Strict decoding would fail a whole buffer ahead, and so could not name the line.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except (LookupError, ValueError):
        raise InvalidInput(f"unknown encoding {encoding!r}; try utf-8, utf-16, cp1252 or gb18030", "encoding") from None
    cause = f"this is not {encoding} text; save the file as UTF-8, or give --encoding (such as cp1252, gb18030, utf-16)"
    number, at_start = 1, True
    try:
        while piece := text.readline(ROW_LIMIT):
            if _UNDECODED.search(piece):
                raise BadRow(number, cause)
            # Files joined by `cat` have a byte-order mark on later lines too.
            yield number, piece.removeprefix("\ufeff") if at_start else piece
            at_start = piece.endswith("\n")
            number += at_start
    except UnicodeError:
        raise BadRow(number, cause) from None
    finally:
        if not stream.closed:
            text.detach()  # The stream stays its owner's to close.


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    """Pass lines on, refusing one that is too long to be an item."""
    for number, piece in pieces:
        if len(piece) >= ROW_LIMIT - 1:
            raise BadRow(number, TOO_LARGE)
        yield number, piece


def read_lines(pieces: Iterable[Line]) -> Iterator[Row]:
    """Yield each line that is not blank, without the spaces around it."""
    for number, line in whole_lines(pieces):
        if value := line.strip():
            yield number, value


def quoted(value: object) -> str:
    """A user's value, short enough and plain enough for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
