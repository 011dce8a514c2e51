"""DBOS with one queued workflow for each item, settling item by item.

A parent workflow would checkpoint each enqueue and poll for each result. The ledger spares DBOS both, lets it enqueue
in one transaction, and announces the close as it does for the other peers.
"""

import os
import threading

from dbos import DBOS, DBOSClient
from sqlalchemy import create_engine, text

from benchmarks.drivers.ledger import LedgerDriver, run_item
from benchmarks.drivers.protocol import READY, SUBMITTERS, option, say

POLL_SECONDS = 0.5
# Enough to keep a process busy from one poll to the next, and few enough that both processes get a share.
IN_FLIGHT = 250

DBOS.workflow(name="child")(run_item)


def launch() -> None:
    identity = {"name": "bench", "application_version": "1", "executor_id": str(os.getpid())}
    DBOS(config={**identity, "system_database_url": option("url"), "log_level": "WARNING"})
    DBOS.launch()
    DBOS.register_queue("children", polling_interval_sec=POLL_SECONDS, worker_concurrency=IN_FLIGHT)


class DbosQueue(LedgerDriver):
    def setup(self) -> None:
        super().setup()
        launch()
        DBOS.destroy()

    def work(self) -> None:
        launch()
        say(READY)
        threading.Event().wait()

    def connect(self) -> None:
        super().connect()
        self.engine = create_engine(option("url"), pool_size=SUBMITTERS)
        self.client = DBOSClient(system_database_engine=self.engine)

    def submit(self, items: int, seconds: float) -> int:
        options = {"queue_name": "children", "workflow_name": "child", "app_version": "1"}
        with self.engine.begin() as connection:
            parent = int(connection.scalar(text("SELECT open_parent(:items)"), {"items": items}))
            for n in range(items):
                self.client.enqueue_in_transaction(connection, options, parent, n, seconds)
        return parent


if __name__ == "__main__":
    DbosQueue().main()
