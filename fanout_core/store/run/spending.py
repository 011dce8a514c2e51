"""Recording what runs have spent."""

from collections.abc import Sequence
from typing import NamedTuple

from fanout_core.model.money import Amounts
from fanout_core.store.connection import arrays
from fanout_core.store.connection.database import Database


class Spending(NamedTuple):
    """All that the run with this token has spent so far."""

    task_id: int | None
    position: int | None
    token: int
    totals: Amounts


def record(db: Database, reports: Sequence[Spending]) -> None:
    """It is safe to repeat, and to call with an older report."""
    rows = [(*report[:3], *amount) for report in reports for amount in report.totals.items()]
    tasks, positions, tokens, names, amounts = zip(*rows, strict=True)
    db.write(
        "SELECT fanout.record_spending(%(tasks)s, %(positions)s, %(tokens)s, %(names)s, %(amounts)s)",
        {
            "tasks": arrays.plain(tasks),
            "positions": arrays.plain(positions),
            "tokens": arrays.plain(tokens),
            "names": arrays.texts(names),
            "amounts": arrays.plain(amounts),
        },
    )
