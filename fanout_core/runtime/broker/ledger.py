"""Getting runs' spending to the database. It is written before any step or outcome that follows it."""

from collections.abc import Iterable

from fanout_core.runtime.claim import Claim
from fanout_core.store.connection.database import Database
from fanout_core.store.run import spending


def write(db: Database, claims: Iterable[Claim]) -> None:
    """Record what these runs have spent since it was last recorded. Any thread may."""
    sharers = (each for claim in claims for each in (claim, *claim.followers))
    news = {c.token: (c, totals) for c in sharers if (totals := c.spent) and totals is not c.recorded}.values()
    if news:
        spending.record(db, [spending.Spending(c.task_id, c.position, c.token, totals) for c, totals in news])
        for claim, totals in news:
            claim.recorded = totals
