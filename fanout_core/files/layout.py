"""The columns of an export: where each comes from, its heading and its place. Files and frames share them."""

import re
from contextlib import suppress
from datetime import date
from typing import Any

from fanout_core.model import answers
from fanout_core.model.values import ItemRecord

COLUMN_LIMIT = 16_384  # Excel's.
# A longer field name is content rather than a heading, and the names are all held in memory.
NAME_LIMIT = 255

OTHER_FIELDS = "other_fields"
NOTE = "export_note"
# The parts of a record that give one column each, and those that give one for each field if they are objects.
SINGLE = ("key", "state", "corrected", "error", "attempts", "on_item_error", "previous_result")
SPREAD = ("data", "column", "result", "correction", "spent")
_OWN = ("key", "state", "error", "attempts", OTHER_FIELDS, NOTE)
# What XML or UTF-8 cannot hold, and what stops CSV readers. Tabs and line ends are fine.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

# Where a column comes from: a part of the record, and a field of it (None for a value that is not an object).
Source = tuple[str, str | None]


def writable(text: str) -> str:
    return _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def dated(value: Any) -> Any:
    """A value of a result's own columns, as a date if it is one."""
    # Spreadsheets have no dates before 1900, and disagree about its first two months.
    if isinstance(value, str) and re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", value) and value >= "1900-03":
        with suppress(ValueError):
            return date.fromisoformat(value)
    return value


def parts_of(r: ItemRecord) -> tuple[Any, ...]:
    """A record's SINGLE and SPREAD parts. "correction" has a person's values for the columns that its result lacks."""
    result, own, added, marks = r.result, None, None, None
    if r.correction:
        had, marks = answers.columns_of(result), ", ".join(r.correction)
        added = {name: value for name, value in r.correction.items() if name not in had}
        result = answers.corrected(result, {name: value for name, value in r.correction.items() if name in had})
    if isinstance(result, dict) and isinstance(result.get(answers.OWN_COLUMNS), dict):
        result = dict(result)
        own = {name: dated(value) for name, value in result.pop(answers.OWN_COLUMNS).items()}
    single = r.key, str(r.state), marks, r.error, r.attempts, r.on_item_error, r.previous_result
    return *single, r.data, own, result, added, r.spent or None


class Layout:
    """The sources that the records have had so far, each with a number."""

    def __init__(self) -> None:
        self._sources: dict[Source, int] = {}

    def number(self, source: Source) -> int:
        return self._sources.setdefault(source, len(self._sources))

    def has_column(self, part: str, name: str) -> bool:
        """Whether a field gets a column. One that does not goes in OTHER_FIELDS."""
        if (part, name) in self._sources:
            return True
        # Room is kept for the table's own columns, and for data and results that are not objects.
        if len(name) > NAME_LIMIT or len(self._sources) >= COLUMN_LIMIT - len(_OWN) - 2:
            return False
        self.number((part, name))
        return True

    def home(self, source: Source) -> Source:
        """The source in whose column this one goes. A correction joins the column that other results have."""
        part, name = source
        if part != "correction":
            return source
        homes: list[Source] = [("column", name), ("result", name), *[("result", None)] * (name == answers.WHOLE)]
        return next((home for home in homes if home in self._sources), source)

    def places(self) -> dict[int, int]:
        """For each source's number, the place of its column."""
        order = {source: place for place, source in enumerate(self.headings())}
        return {number: order[self.home(source)] for source, number in self._sources.items()}

    def headings(self) -> dict[Source, str]:
        """Headings in their order. Results choose before data, so a result's field keeps its name."""
        taken = {*_OWN, *(part for part, name in self._sources if name is None)}
        parts: dict[str, dict[Source, str]] = {"spent": {}, "result": {}, "column": {}, "correction": {}, "data": {}}
        for part, headings in parts.items():
            for name in [source[1] for source in self._sources if source[0] == part and self.home(source) == source]:
                heading = part if name is None else f"spent.{name}" if part == "spent" else writable(name)
                while name is not None and (heading in taken or not heading.strip()):
                    heading = f"{part}.{heading}"
                taken.add(heading)
                headings[part, name] = heading
        own: dict[Source, str] = {
            (name, None): name
            for name in (*SINGLE, OTHER_FIELDS)
            if name in ("key", "state", "error", "attempts") or (name, None) in self._sources
        }
        first = dict(list(own.items())[:2])
        return first | {source: heading for part in SPREAD for source, heading in parts[part].items()} | own
