"""The option `rows`: the lines of a table to read, such as "3,5-90". It settles every doubt about a table's layout."""

import re
import sys
from dataclasses import dataclass
from itertools import pairwise

from fanout_core.files.text import quoted
from fanout_core.model.errors import InvalidInput

_END = sys.maxsize
_RANGE = re.compile(r"\s*([0-9]{1,12})\s*(?:([-–])\s*([0-9]{1,12})?\s*)?")


@dataclass(frozen=True)
class Selection:
    """Ranges of lines, each with its first and its last. With none, every line is read."""

    ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> "Selection":
        if not text:
            return cls()
        parts = [_RANGE.fullmatch(part) for part in str(text).split(",")]
        ranges = tuple((int(part[1]), int(part[3] or _END) if part[2] else int(part[1])) for part in parts if part)
        rising = all(0 < first <= last for first, last in ranges) and all(a[1] < b[0] for a, b in pairwise(ranges))
        if not (all(parts) and rising):
            raise InvalidInput(f"--rows takes rising line numbers, such as 3- or 1,3-90, not {quoted(text)}", "rows")
        if ranges[0][0] == ranges[-1][1]:
            raise InvalidInput(f"--rows {ranges[0][0]} is a header alone; give --rows {ranges[0][0]}- to go on", "rows")
        return cls(ranges)

    def __contains__(self, line: int) -> bool:
        return not self.ranges or any(first <= line <= last for first, last in self.ranges)

    def __str__(self) -> str:
        return ",".join(str(a) if a == b else f"{a}-{'' if b == _END else b}" for a, b in self.ranges)

    def names(self, line: int) -> bool:
        """Whether the user has written this very number, and so has looked at the line."""
        return any(line in ends for ends in self.ranges)

    def between(self, first: int, last: int = _END) -> "Selection":
        cut = ((max(a, first), min(b, last)) for a, b in self.ranges or [(1, _END)])
        return Selection(tuple((a, b) for a, b in cut if a <= b))
