"""How a task shows itself in a notebook."""

from collections.abc import Iterable
from itertools import islice

from fanout_core.model.values import ItemRecord
from fanout_core.tables import frames, showing

ROWS = 10
_COLUMNS = 20


def as_html(summary: str, total: int, records: Iterable[ItemRecord]) -> str:
    """The summary, and the start of an export without its empty columns."""
    gathered = frames.gathered(islice(records, ROWS)).items()
    filled = [[heading, *values] for heading, (_, values) in gathered if any(value is not None for value in values)]
    if not filled:
        return showing.paragraph(summary)
    # The results stand after the data, so it is the middle that gives way.
    rows = list(zip(*(filled if len(filled) <= _COLUMNS else filled[:5] + filled[5 - _COLUMNS :]), strict=True))
    cut = f"{len(rows) - 1} of {total:,} items, and {len(rows[0])} of {len(filled):,} columns"
    whole = len(rows) > total and len(rows[0]) == len(filled)
    return showing.paragraph(summary) + showing.as_html(rows) + ("" if whole else showing.paragraph(cut))
