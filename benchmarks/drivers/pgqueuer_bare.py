"""Reference: PgQueuer running jobs that do nothing, with no parent and no result."""

import time

from pgqueuer import Job

from benchmarks.drivers.ledger import query
from benchmarks.drivers.pgqueuer_items import PgQueuerItems
from benchmarks.drivers.protocol import Outcome

# With no parent there is no close to announce. This adds under 1% to a run of 5,000.
POLL_SECONDS = 0.005


class PgQueuerBare(PgQueuerItems):
    async def enqueue(self, items: int, seconds: float) -> list[int]:
        return list(await self.queries.enqueue(["child"] * items, [None] * items, [0] * items))

    async def handle(self, job: Job) -> None:
        pass

    def wait(self, task: object) -> None:
        while query("SELECT max(id) FROM pgqueuer") != [None]:
            time.sleep(POLL_SECONDS)

    def outcome(self, task: list[int]) -> Outcome:  # type: ignore[override]
        """Take PgQueuer's own log of successes in place of results."""
        position = {job: n for n, job in enumerate(task)}
        succeeded = query("SELECT job_id FROM pgqueuer_log WHERE status = 'successful' AND job_id = ANY(%s)", task)
        return {"closes": None, "results": [{"n": position[job]} for job in succeeded]}


if __name__ == "__main__":
    PgQueuerBare().main()
