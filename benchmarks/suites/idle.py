"""Statements that an idle worker's busiest process sends, with 1 queue and with 20, counted in the server's log."""

import csv
import io
import re
import time
from collections import Counter

from benchmarks.harness.bench import PROCESSES, WARM_UP_ITEMS, Bench
from benchmarks.harness.deployment import Deployment
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.servers import execute

QUEUES = {"1 queue": 1, "20 queues": 20}
# Five renewals of a lease.
WINDOW_SECONDS = 10
SETTLE_SECONDS = 2
# Columns of Postgres's CSV log.
CLIENT, MESSAGE = 4, 13

_LOGGED = re.compile(r"(?:statement|execute [^:]*): (.*)", re.DOTALL)
_QUOTED_OR_COMMENT = re.compile(r"'[^']*'|--[^\n]*")
_BOOKKEEPING = re.compile(r"\s*($|(BEGIN|COMMIT|ROLLBACK|SET)\b)", re.IGNORECASE)


def count_statements(text: str) -> int:
    """Count the statements sent in one round trip, apart from BEGIN, COMMIT, ROLLBACK and SET."""
    return sum(not _BOOKKEEPING.match(part) for part in _QUOTED_OR_COMMENT.sub("", text).split(";"))


def _busiest(deployment: Deployment, server: str, seconds: float) -> tuple[float, float]:
    """Return the most statements, and the most round trips, that one process sent in a second, on average."""
    owners = deployment.connection_owners()
    [(log, offset)] = execute(server, "SELECT log, size FROM pg_current_logfile() log, pg_stat_file(log)")
    time.sleep(seconds)
    [(data,)] = execute(server, "SELECT substr(pg_read_binary_file(%s), %s)", log, offset + 1)
    owners |= deployment.connection_owners()

    statements: Counter[int | None] = Counter()
    trips: Counter[int | None] = Counter()
    for row in csv.reader(io.StringIO(bytes(data).decode())):
        if logged := _LOGGED.match(row[MESSAGE]):
            # Connections that came and went within the window count together, as one more process.
            owner = owners.get(int(row[CLIENT].rpartition(":")[2]))
            statements[owner] += count_statements(logged[1])
            trips[owner] += 1
    if not trips:
        raise BenchmarkError("the server logged no statement, though a live worker renews its lease")
    return max(statements.values()) / seconds, max(trips.values()) / seconds


def run(bench: Bench) -> list[Figure]:
    target = Target("<=", 3)
    statements = {name: Figure("Idle statements of a process", name, "/s", target) for name in QUEUES}
    trips = {name: Figure("Idle round trips of a process, with BEGIN and COMMIT", name, "/s") for name in QUEUES}
    for name in bench.turns(list(QUEUES)):
        with bench.deploy("fanout", more_queues=QUEUES[name] - 1) as deployment:
            execute(deployment.url, f"ALTER DATABASE {deployment.url.rpartition('/')[2]} SET log_statement = 'all'")
            deployment.start_workers(PROCESSES)
            deployment.run(WARM_UP_ITEMS)
            deployment.client.kill()
            time.sleep(SETTLE_SECONDS)
            sent, round_trips = _busiest(deployment, bench.postgres.url, bench.size(WINDOW_SECONDS, least=4))
        statements[name].samples.append(sent)
        trips[name].samples.append(round_trips)
    return [*statements.values(), *trips.values()]
