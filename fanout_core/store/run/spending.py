"""Recording what runs have spent."""

from collections.abc import Sequence
from typing import NamedTuple

from fanout_core.model.money import Amounts
from fanout_core.store.connection.arrays import columns, plain, texts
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
    db.write(
        "SELECT fanout.record_spending(%(tasks)s, %(positions)s, %(tokens)s, %(names)s, %(amounts)s)",
        columns(rows, tasks=plain, positions=plain, tokens=plain, names=texts, amounts=plain),
    )
