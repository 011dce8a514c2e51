"""What comparing gives, and how it shows itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fanout_core.tables import showing

Reason = Literal["differs", "missing", "failed", "unfinished", "unknown"]

_DIFFERENCES_SHOWN = 20
_NAMES_SHOWN = 5
_NO_VALUE = {"missing": "(no such item)", "failed": "(failed)", "unfinished": "(not run)"}


@dataclass
class Agreement:
    """One column's score. Of its `total`, `unanswered` lack an answer on a side, and `corrected` have a person's."""

    same: int = 0
    total: int = 0
    unanswered: int = 0
    corrected: int = 0


@dataclass(frozen=True)
class Difference:
    """A miss. `value` is the task's and `expected` the other side's, and `corrected` says that either is a person's.

    Its `reason` is that the value "differs", that the task's item is "missing", "failed" or "unfinished", or that the
    answer is "unknown" to the other task.
    """

    key: str
    column: str
    value: Any
    expected: Any
    reason: Reason = "differs"
    corrected: bool = False


@dataclass(frozen=True, repr=False)
class Comparison:
    """A task beside other answers. Its long lists are on disk, and items that both sides answered come first.

    `missing` has the keys that only the other side has, and `extra` those that only the task has.
    `ignored` has the other side's columns that no result of the task has.
    """

    columns: dict[str, Agreement]
    differences: Sequence[Difference]
    missing: Sequence[str]
    extra: Sequence[str]
    ignored: list[str]

    def __repr__(self) -> str:
        return "\n\n".join(part if isinstance(part, str) else showing.as_text(part) for part in self._parts())

    def _repr_html_(self) -> str:
        return "".join(showing.paragraph(p) if isinstance(p, str) else showing.as_html(p) for p in self._parts())

    def _parts(self) -> Iterator[showing.Rows | str]:
        scores = self.columns.values()
        more = [name for name in ("unanswered", "corrected") if any(getattr(score, name) for score in scores)]
        yield [
            ["column", "same", "total", "agreement", *more],
            *(
                [name, score.same, score.total, _share(score), *(getattr(score, each) for each in more)]
                for name, score in self.columns.items()
            ),
        ]
        if shown := self.differences[:_DIFFERENCES_SHOWN]:
            yield [["key", "column", "value", "expected", ""], *map(_row, shown)]
        if len(self.differences) > len(shown):
            yield f"These are the first {len(shown)} of {len(self.differences):,} differences."
        for label, names in (
            ("Keys that the task lacks, counted as misses", self.missing),
            ("Keys that only the task has, not counted", self.extra),
            ("Columns that no result has, not compared", self.ignored),
        ):
            if names:
                rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
                yield f"{label}: {', '.join(map(showing.brief, names[:_NAMES_SHOWN]))}{rest}"


def _share(score: Agreement) -> str:
    return f"{score.same * 1000 // score.total / 10:g}%"  # Rounded down, so that only all of them make 100%.


def _row(miss: Difference) -> list[object]:
    expected = "(no answer)" if miss.reason == "unknown" else miss.expected
    return [miss.key, miss.column, _NO_VALUE.get(miss.reason, miss.value), expected, "corrected" * miss.corrected]
