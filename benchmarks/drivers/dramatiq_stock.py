"""Stock dramatiq-pg, settling item by item. It has no bulk enqueue."""

import threading

import dramatiq
from dramatiq.middleware import Retries
from dramatiq_pg import PostgresBroker, generate_init_sql

from benchmarks.drivers.ledger import LedgerDriver, open_parent, query, run_item
from benchmarks.drivers.protocol import READY, option, say

THREADS = 8
# More than any run holds: the consumer sleeps for up to a second whenever its prefetch is full.
PREFETCH = 65_535

broker = PostgresBroker(url=option("url"), results=False, middleware=[Retries()])
actor = dramatiq.actor(run_item, broker=broker)


class DramatiqStock(LedgerDriver):
    def setup(self) -> None:
        super().setup()
        query(generate_init_sql())

    def work(self) -> None:
        worker = dramatiq.Worker(broker, worker_threads=THREADS)
        worker.queue_prefetch = PREFETCH
        worker.start()
        say(READY)
        threading.Event().wait()

    def submit(self, items: int, seconds: float) -> int:
        parent = open_parent(items)
        for n in range(items):
            actor.send(parent, n, seconds)
        return parent


if __name__ == "__main__":
    DramatiqStock().main()
