"""JSON Lines, and a JSON array read one element at a time.

The standard decoder runs over a sliding window. That keeps integers of any size and lone surrogates, as everywhere
else in Fanout, and gives each element its line number.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from fanout_core.files.text import ROW_LIMIT, TOO_LARGE, BadRow, Line, Row, quoted, read_lines

AHEAD = 2**16

_SPACE = re.compile(r"[ \t\r\n]*")


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON value; write null, or put it in quotes")


def _finite(digits: str) -> float:
    number = float(digits)
    if math.isinf(number):
        raise ValueError(f"the number {quoted(digits)} is out of range; put it in quotes")
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {quoted(name)} occurs twice in one object")
    return value


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite, object_pairs_hook=_object)


def _explain(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "the item is nested more than 100 levels deep"
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition("; use sys.")[0]
    if error.doc.startswith(("//", "/*"), error.pos):
        return "JSON cannot hold comments"
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON: {cause[0].lower()}{cause[1:]} at {quoted(found) if found else 'the end'}"


def read_json_lines(pieces: Iterable[Line]) -> Iterator[Row]:
    """Yield the value on each line that is not blank."""
    count, number, value = 0, 0, None
    for count, (number, line) in enumerate(read_lines(pieces), 1):
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            hint = "; for one JSON array, give --format json" if count == 1 and line.startswith("[") else ""
            raise BadRow(number, _explain(error) + hint) from None
        yield number, value
    if count == 1 and isinstance(value, list):
        raise BadRow(number, "the file is one JSON array, not one item a line; give --format json")


class _Window:
    """The text from the reading position to at least AHEAD characters on, or as far as a longer value needs."""

    def __init__(self, pieces: Iterator[Line]) -> None:
        self.pieces = pieces
        self.line, self.text = next(pieces, (1, ""))
        self.position = 0
        self.ended = False

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        if len(self.text) - position < AHEAD:
            self.widen(2 * AHEAD)  # Twice what is needed, so that each character is copied twice at most.

    def widen(self, size: int) -> None:
        if self.ended:
            return
        parts = [self.text[self.position :]]
        ahead = len(parts[0])
        for _, piece in self.pieces:
            parts.append(piece)
            ahead += len(piece)
            if ahead >= size:
                break
        else:
            self.ended = True
        self.text, self.position = "".join(parts), 0

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while (space := _SPACE.match(self.text, self.position)) and space.end() > self.position:
            self.advance(space.end())
        return self.text[self.position : self.position + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        if found:
            self.advance(self.position + 1)
        return found

    def value(self) -> Row:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                ahead = len(self.text) - self.position
                cut_by_window = error.pos - self.position > ahead // 2 or error.msg.startswith("Unterminated")
                if self.ended or not cut_by_window:
                    raise BadRow(line + self.text.count("\n", self.position, error.pos), _explain(error)) from None
                if ahead > ROW_LIMIT:
                    raise BadRow(line, TOO_LARGE) from None
                self.widen(min(4 * ahead, ROW_LIMIT + 1))
            except (ValueError, RecursionError) as error:
                raise BadRow(line, _explain(error)) from None
            else:
                self.advance(end)
                return line, value


def read_json_array(pieces: Iterator[Line]) -> Iterator[Row]:
    """Yield each element of the array, with the line on which it starts."""
    window = _Window(pieces)
    if not window.take("["):
        found = {
            "": "is empty",
            "/": "starts with a comment",
            "{": "starts with an object; for one object a line, give --format jsonl",
        }.get(window.peek(), f"starts with {quoted(window.peek())}")
        raise BadRow(window.line, f"expected a JSON array, but the file {found}")
    closed = window.take("]")
    while not closed:
        yield window.value()
        closed = window.take("]")
        if not closed and not window.take(","):
            cause = "expected a comma or ] after an item" if window.peek() else "the file ends before the array's ]"
            raise BadRow(window.line, f"not valid JSON: {cause}")
        if not closed and window.peek() == "]":
            raise BadRow(window.line, "not valid JSON: a comma follows the last item")
    if window.peek():
        raise BadRow(window.line, "more text follows the array; for one item a line, give --format jsonl")
