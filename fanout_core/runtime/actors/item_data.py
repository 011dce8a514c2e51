"""A claim brings its item's data only if that is small. A run fetches the rest, so only running items take memory."""

import asyncio

from fanout_core.model.errors import Interrupted
from fanout_core.model.values import Item
from fanout_core.runtime.claim import Claim
from fanout_core.runtime.run.run import Run
from fanout_core.store.connection.database import patiently
from fanout_core.store.task import items


def item_of(run: Run, claim: Claim) -> Item:
    """The fetch, and any outage of the database during it, does not count towards the timeout."""
    if not claim.large:
        return Item(claim.key, claim.data)
    with run.scope.timeout.paused():
        found = patiently(lambda: items.data_at(run.session.db, run.task.id, claim.position, claim.version))
    if not found:
        raise Interrupted  # Its data has been replaced, and the claim revoked.
    return Item(claim.key, found[0])


async def item_of_async(run: Run, claim: Claim) -> Item:
    return await asyncio.to_thread(item_of, run, claim) if claim.large else item_of(run, claim)
