"""Setting a task's answers beside others. Both sides go to a temporary SQLite file, so memory stays flat."""

import pickle
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from fanout_core.model import answers
from fanout_core.model.errors import InvalidInput
from fanout_core.model.states import ItemState
from fanout_core.model.values import ItemRecord
from fanout_core.tables.agreement import agree, day_is_first
from fanout_core.tables.comparison import Agreement, Comparison, Difference, Reason
from fanout_core.tables.stored_list import StoredList

_GAPS: dict[str, Reason | None] = {ItemState.SUCCEEDED: None, ItemState.FAILED: "failed"}
_MISSING = pickle.dumps(({}, "missing", ()))
_MOST_COLUMNS = 16_384  # As in a spreadsheet. Results whose fields are content would give a column for each.


class Answers(NamedTuple):
    """One key's values by column. With a `gap`, it has none but those that a person `corrected`."""

    key: str
    values: dict[str, Any]
    gap: Reason | None = None
    corrected: Collection[str] = ()


def answers_of(key: str, state: str, result: Any, correction: dict[str, Any]) -> Answers:
    return Answers(key, answers.columns_of(result) | correction, _GAPS.get(state, "unfinished"), tuple(correction))


def of_records(records: Iterable[ItemRecord], only_fields: bool = False) -> Iterator[Answers]:
    for record in records:
        result = answers.fields_of(record.result) if only_fields else record.result
        yield answers_of(record.key, record.state, result, record.correction)


def compare(task: Iterable[Answers], other: Iterable[Answers], wanted: Sequence[str] | None = None) -> Comparison:
    """Score each of the other side's columns that the task has, or those `wanted`, over the other side's keys."""
    with closing(sqlite3.connect("")) as file:
        file.execute("PRAGMA journal_mode = OFF")
        theirs, ours = _Side(file, "other", other), _Side(file, "task", task)
        _match_file_names(file)
        pairs, ignored = _pairs(ours.columns, theirs.columns, wanted)
        scores = {name: Agreement(total=theirs.count) for name in pairs}
        misses = _misses(file, ours, theirs, pairs, scores)
        differences = StoredList(misses, lambda fields: Difference(*fields))
        return Comparison(scores, differences, _only(file, "other", "task"), _only(file, "task", "other"), ignored)


class _Side:
    """Answers in a table of the file, and what was learnt of their columns on the way."""

    def __init__(self, file: sqlite3.Connection, table: str, rows: Iterable[Answers]) -> None:
        self.columns: dict[str, Any] = {}
        self._date_orders: defaultdict[str, set[bool]] = defaultdict(set)
        file.execute(f"CREATE TABLE {table} (key, answered, answers)")
        self.count = file.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", map(self._noted, rows)).rowcount
        try:
            file.execute(f"CREATE UNIQUE INDEX {table}_key ON {table} (key)")
        except sqlite3.IntegrityError:
            [(key,)] = file.execute(f"SELECT key FROM {table} GROUP BY key HAVING count(*) > 1 LIMIT 1")
            raise InvalidInput(f"the key {key!r} occurs twice in the known answers", "other") from None

    def day_first(self, column: str) -> bool | None:
        orders = self._date_orders[column]
        return next(iter(orders)) if len(orders) == 1 else None

    def _noted(self, row: Answers) -> tuple[str, bool, bytes]:
        for name, value in row.values.items():
            self.columns[name] = None
            if type(value) is str and len(value) <= 10 and (order := day_is_first(value)) is not None:
                self._date_orders[name].add(order)
        if len(self.columns) > _MOST_COLUMNS:
            raise InvalidInput(f"the answers have more than {_MOST_COLUMNS:,} different fields to compare", "other")
        return row.key, row.gap is None, pickle.dumps(row[1:])


def _match_file_names(file: sqlite3.Connection) -> None:
    """If no key is on both sides, `a.pdf` stands for the task's one key that ends in `/a.pdf`."""
    if file.execute("SELECT 1 FROM other JOIN task USING (key) LIMIT 1").fetchone():
        return
    file.create_function("file_name", 1, lambda key: key.rpartition("/")[2])
    file.execute("CREATE TABLE named (name PRIMARY KEY, key)")
    file.execute("INSERT INTO named SELECT file_name(key), key FROM task GROUP BY 1 HAVING count(*) = 1")
    file.execute(
        """UPDATE other SET key = (SELECT key FROM named WHERE name = other.key)
           WHERE key LIKE '%_.__%' AND key IN (SELECT name FROM named)"""
    )


def _pairs(
    ours: Collection[str], theirs: Collection[str], wanted: Sequence[str] | None
) -> tuple[dict[str, str], list[str]]:
    """The other side's name for each of the task's columns that is compared, and its names that are left."""
    if not theirs:
        raise InvalidInput("the other side has no answers to compare with", "other")
    ours = ours or theirs  # With no result at all, every answer is a miss.
    by_folded = {_folded(name): name for name in ours}
    found = {name: name if name in ours else by_folded.get(_folded(name)) for name in theirs}
    # An export puts a field whose name is taken, such as `state`, under a longer heading.
    longer = {f"{part}.{name}": name for part in ("result", "column") for name in ours}
    pairs = {name: heading for heading, name in found.items() if name is not None}
    pairs |= {name: name for name in pairs if name in theirs}
    pairs |= {name: heading for heading, name in longer.items() if heading in theirs and heading not in ours}
    if unknown := [name for name in wanted or () if name not in pairs]:
        raise InvalidInput(f"the two sides do not both have {_listed(unknown)}; they share {_listed(pairs)}", "columns")
    if not pairs:
        sides = f"the results have {_listed(ours)}, and the other side has {_listed(theirs)}"
        raise InvalidInput(f"there is no column to compare: {sides}", "other")
    used = set(pairs.values())
    return {name: pairs[name] for name in wanted or pairs}, [] if wanted else [n for n in theirs if n not in used]


def _misses(
    file: sqlite3.Connection, ours: _Side, theirs: _Side, pairs: dict[str, str], scores: dict[str, Agreement]
) -> Iterator[tuple[Any, ...]]:
    """Yield the fields of each Difference, and count into `scores` meanwhile."""
    columns = [(n, heading, scores[n], (ours.day_first(n), theirs.day_first(heading))) for n, heading in pairs.items()]
    query = """SELECT other.key, task.answers, other.answers FROM other LEFT JOIN task USING (key)
               WHERE coalesce(task.answered AND other.answered, 0) = ? ORDER BY other.rowid"""
    for answered in (True, False):
        for key, mine, known in file.execute(query, (answered,)):
            values, gap, corrected = pickle.loads(mine or _MISSING)
            expectations, their_gap, their_corrected = pickle.loads(known)
            for name, heading, score, day_first in columns:
                value, expected = values.get(name), expectations.get(heading)
                by_hand = name in corrected or heading in their_corrected
                score.corrected += by_hand
                if gap and name not in corrected:
                    reason = gap
                elif their_gap and heading not in their_corrected:
                    reason = "unknown"
                elif agree(value, expected, day_first):
                    score.same += 1
                    continue
                else:
                    reason = "differs"
                score.unanswered += reason != "differs"
                yield key, name, value, expected, reason, by_hand


def _only(file: sqlite3.Connection, table: str, but_not: str) -> Sequence[str]:
    rows = file.execute(f"SELECT key FROM {table} WHERE key NOT IN (SELECT key FROM {but_not}) ORDER BY rowid")
    return StoredList((key for (key,) in rows), str)


def _folded(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in islice(names, 12)) + (", ..." if len(names) > 12 else "") or "none"
