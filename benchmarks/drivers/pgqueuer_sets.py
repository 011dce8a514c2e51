"""Reference: PgQueuer with an expert's settling in sets.

PgQueuer's own pick serves as the claim, and the guarded settle drops a duplicate. One statement stores whatever has
finished since the last one, with no timer. A handler returns only once its result is committed, so a crash loses none.
"""

import asyncio
import json

from pgqueuer import Job

from benchmarks.drivers.pgqueuer_items import PgQueuerItems, async_child


class Finished:
    """The results of one parent that are waiting for the same commit."""

    def __init__(self) -> None:
        self.results: dict[int, str] = {}
        self.stored = asyncio.Event()


class PgQueuerSets(PgQueuerItems):
    # Of 100, 250, 500 and 1,000, this did best.
    batch = 500

    def __init__(self) -> None:
        self.finished: dict[int, Finished] = {}
        self.any_finished = asyncio.Event()

    async def handle(self, job: Job) -> None:
        parent, n, seconds = json.loads(job.payload)
        result = json.dumps(await async_child(n, seconds))
        if parent not in self.finished:
            self.finished[parent] = Finished()
            self.any_finished.set()
        group = self.finished[parent]
        group.results[n] = result
        await group.stored.wait()

    async def settle(self) -> None:
        while await self.any_finished.wait():
            self.any_finished.clear()
            groups, self.finished = self.finished, {}
            # One transaction, with parents locked in the same order in every process.
            rows = [(p, list(group.results), list(group.results.values())) for p, group in sorted(groups.items())]
            await self.pool.executemany("SELECT settle_items($1, $2, $3)", rows)
            for group in groups.values():
                group.stored.set()

    async def consume(self) -> None:
        await asyncio.gather(super().consume(), self.settle())


if __name__ == "__main__":
    PgQueuerSets().main()
