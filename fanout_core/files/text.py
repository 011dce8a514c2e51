"""Bytes to numbered lines, and the error that names one of them."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

from fanout_core.files.decoding import guess_encoding
from fanout_core.model.encoding import DATA_LIMIT
from fanout_core.model.errors import InvalidInput

# Characters held for one row. An item within DATA_LIMIT can be six times as long in escapes, and indented besides.
ROW_LIMIT = 8 * DATA_LIMIT + 2**19
TOO_LARGE = f"the row is too large: an item's data may take {DATA_LIMIT >> 20} MiB"

Line = tuple[int, str]
Row = tuple[int, Any]

_CHUNK = 2**17
_SAMPLE_LINES, _SAMPLE_SIZE = 200, 2**20
_GIVE_ENCODING = "save the file as UTF-8, or give --encoding"
_UNDECODED = re.compile("[\udc80-\udcff]")


class BadRow(Exception):
    """A fault at a line of a file whose name the caller adds."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line

    def __reduce__(self) -> tuple[Any, ...]:
        return BadRow, (self.line, str(self))


def decode(stream: IO[bytes], encoding: str | None) -> Iterator[Line]:
    """Yield numbered lines, each with its "\\n". A long line comes in pieces that share a number."""
    cause = f"this is not {encoding or 'UTF-8'} text; {_GIVE_ENCODING} (such as cp1252, gb18030, utf-16)"
    number, at_start = 1, True
    try:
        for text in _decoded(stream, encoding):
            for piece in io.StringIO(text):
                if _UNDECODED.search(piece):
                    raise BadRow(number, cause)
                # Files joined by `cat` have a byte-order mark on later lines too.
                yield number, piece.removeprefix("\ufeff") if at_start else piece
                at_start = piece.endswith("\n")
                number += at_start
    except UnicodeError:
        raise BadRow(number, cause) from None


def _decoded(stream: IO[bytes], encoding: str | None) -> Iterator[str]:
    """Text in chunks. ASCII is the same in every code page, so the choice waits for the first byte that is not."""
    decoder = _decoder(encoding or "ascii")
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    while chunk := stream.read(_CHUNK):
        if not encoding and (not chunk.isascii() or b"\0" in chunk):
            chunk += stream.read(_CHUNK)
            decoder = _decoder(encoding := _encoding_of(chunk))
        yield line_ends.decode(decoder.decode(chunk))
    yield line_ends.decode(decoder.decode(b"", final=True), final=True)


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # It refuses codecs that are not for text, such as hex.
    except (LookupError, ValueError):
        raise InvalidInput(f"unknown encoding {encoding!r}; try utf-8, utf-16, cp1252 or gb18030", "encoding") from None
    # Strict decoding would fail a whole chunk ahead, and so could not name the line.
    return codecs.getincrementaldecoder(encoding)("surrogateescape")


def _encoding_of(sample: bytes) -> str:
    text = _decoder("utf-8").decode(sample, final=len(sample) < _CHUNK)
    unusual = [line for line in text.split("\n") if not line.isascii()]
    faulty = [line for line in unusual if _UNDECODED.search(line)]
    # A few stray bytes do not make UTF-8 a code page, which would garble all the rest.
    if 2 * len(faulty) <= len(unusual) and text.count("\0") <= len(text) // 10:
        return "utf-8"
    guess, sure = guess_encoding(sample)
    if guess is None:
        raise InvalidInput(f"this is not text; if it is, {_GIVE_ENCODING}", "encoding")
    if not sure:
        # A few accents in English text never make it sure. They are safe if the commonest code page agrees.
        for word in re.findall(rb"[^\s,;]+", sample):
            if (ours := word.decode(guess, "replace")) != (western := word.decode("cp1252", "replace")):
                raise InvalidInput(
                    f"this is not UTF-8, and could say {quoted(ours)} or {quoted(western)}; "
                    f"give --encoding: {guess} for the first, cp1252 for the second, or another, such as gb18030",
                    "encoding",
                )
        return "cp1252"
    return guess


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    """Join each line's pieces, refusing a line that is too long to be an item."""
    parts: list[str] = []
    number = size = 0
    for number, piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) > ROW_LIMIT:
            raise BadRow(number, TOO_LARGE)
        if piece.endswith("\n"):
            yield number, "".join(parts)
            parts, size = [], 0
    if parts:
        yield number, "".join(parts)


def sampled(lines: Iterator[Line]) -> tuple[list[Line], Iterator[Line]]:
    """Enough of the first lines to tell what a file is, and all the lines again."""
    sample: list[Line] = []
    size = 0
    for line in lines:
        sample.append(line)
        size += len(line[1])
        if len(sample) >= _SAMPLE_LINES or (size > _SAMPLE_SIZE and len(sample) > 3):
            break
    return sample, chain(sample, lines)


def read_lines(pieces: Iterable[Line]) -> Iterator[Row]:
    """Yield each line that is not blank, without the spaces around it."""
    for number, line in whole_lines(pieces):
        if value := line.strip():
            yield number, value


def quoted(value: object) -> str:
    """A user's value, short enough and plain enough for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
