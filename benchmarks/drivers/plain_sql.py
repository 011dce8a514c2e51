"""Reference: claiming and settling in sets inside Postgres, with no Python for an item. Two sessions do the work."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.drivers.ledger import LedgerDriver, query

SESSIONS = 2
BATCH = 500


class PlainSql(LedgerDriver):
    def setup(self) -> None:
        super().setup()
        query(Path(__file__).with_suffix(".sql").read_text())

    def submit(self, items: int, seconds: float) -> int:
        parent = int(query("SELECT submit(%s)", items)[0])
        with ThreadPoolExecutor(SESSIONS) as sessions:
            list(sessions.map(query, [f"CALL drain({BATCH})"] * SESSIONS))
        return parent


if __name__ == "__main__":
    PlainSql().main()
