"""Procrastinate with an async task, settling item by item."""

import json

from procrastinate import App, PsycopgConnector
from psycopg import AsyncConnection

from benchmarks.drivers.ledger import LedgerDriver, open_parent
from benchmarks.drivers.protocol import READY, SUBMITTERS, child, option, say

CONCURRENCY = 4

app = App(connector=PsycopgConnector(conninfo=option("url"), max_size=SUBMITTERS))


async def autocommit(connection: AsyncConnection) -> None:
    """Make a statement one round trip and not three, so that the parent's row is not held across any."""
    await connection.set_autocommit(True)


@app.task(name="child")
async def run_item(parent: int, n: int, seconds: float) -> None:
    execute = app.connector.execute_query_one_async
    if (await execute("SELECT claim_item(%(p)s, %(n)s) AS won", p=parent, n=n))["won"]:
        await execute("SELECT settle_item(%(p)s, %(n)s, %(r)s)", p=parent, n=n, r=json.dumps(child(n, seconds)))


class ProcrastinateItems(LedgerDriver):
    def setup(self) -> None:
        super().setup()
        with app.open():
            app.schema_manager.apply_schema()

    def work(self) -> None:
        connector = PsycopgConnector(conninfo=option("url"), max_size=CONCURRENCY + 1, configure=autocommit)
        with app.replace_connector(connector):
            say(READY)
            app.run_worker(concurrency=CONCURRENCY)

    def connect(self) -> None:
        super().connect()
        app.open()

    def submit(self, items: int, seconds: float) -> int:
        parent = open_parent(items)
        run_item.batch_defer(*({"parent": parent, "n": n, "seconds": seconds} for n in range(items)))
        return parent


if __name__ == "__main__":
    ProcrastinateItems().main()
