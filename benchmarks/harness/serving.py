"""`fanout serve` on a database of its own, and a task that is filled in by SQL."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlencode

import psycopg2

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.processes import Process, free_port
from fanout_core import Fanout

APP = "benchmarks.drivers.fanout_ticker:app"
# A CSV or xlsx file begins only when every item has been read.
ANSWER_SECONDS = 900

# Of the first `settled` items, one in 50 has failed, with one of three errors. The others wait in the queue.
FILL = """
    SELECT fanout.submit_task('ticker', 'bench', NULL, 0, '{}', false, NULL, NULL, false, %(total)s, '{}', '{}', '{}');
    INSERT INTO fanout.item (task_id, position, key, data, state, attempts, result, result_bytes, error, data_bytes)
    SELECT 1, n, key, json_build_object('path', '/papers/' || key), state, (state <> 'pending')::integer,
        result, coalesce(octet_length(result::text), 0),
        CASE WHEN state = 'failed' THEN (ARRAY['cannot open /papers/' || key, 'HTTP 404', 'timed out'])[n %% 3 + 1] END,
        length(key) + 21
    FROM generate_series(0, %(total)s - 1) n,
        format('doc-%%s.pdf', n) key,
        lower(CASE WHEN n >= %(settled)s THEN 'pending' WHEN n %% 50 = 49 THEN 'failed' ELSE 'succeeded' END) state,
        LATERAL (SELECT CASE WHEN state = 'succeeded' THEN
            json_build_object('pages', n %% 40, 'text', repeat(md5(key), 4)) END) r(result);
    DELETE FROM fanout.queue;
    UPDATE fanout.task SET state = 'processing', started_at = now(), next_position = total,
        failed = %(settled)s / 50, succeeded = %(settled)s - %(settled)s / 50;
    SELECT fanout.enqueue_children(t, %(settled)s, t.total, 0), fanout.advance_task(1, 0, 0, 0) FROM fanout.task t;
"""


@dataclass
class Api:
    """A database, and the commands that are started on it."""

    bench: Bench
    url: str
    stack: ExitStack
    port: int = 0

    def start(self, command: str, ready: str, *arguments: object) -> Process:
        """Start a command, and wait until it has logged `ready`."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("FANOUT_")}
        process = Process(
            [sys.executable, "-m", "fanout_core", command, "--app", APP, *map(str, arguments)],
            env | {"FANOUT_DATABASE_URL": self.url},
            self.bench.folder / f"fanout {command}.log",
        )
        self.stack.callback(process.kill)
        process.wait_until(lambda: ready in process.log.read_text(), "become ready")
        return process

    def serve(self) -> Process:
        """Start a server, which the requests then go to."""
        self.port = free_port()
        return self.start("serve", "server_ready", "--port", self.port)

    def fill(self, total: int, settled: int) -> None:
        """Make task 1, as it would stand when that many of its items have an outcome."""
        with closing(psycopg2.connect(self.url)) as connection, connection.cursor() as cursor:
            connection.autocommit = True
            cursor.execute(FILL, {"total": total, "settled": settled})

    @contextmanager
    def request(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        """Send one request on a new connection, and raise unless it succeeds."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=ANSWER_SECONDS)) as connection:
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status >= 300:
                raise BenchmarkError(f"{method} {path} answered {response.status}: {response.read(500)!r}")
            yield response

    def get(self, path: str, **params: object) -> Any:
        """Return a route's JSON."""
        with self.request("GET", f"{path}?{urlencode(params)}") as response:
            return json.load(response)


@contextmanager
def api_on(bench: Bench) -> Iterator[Api]:
    """A migrated database, with nothing running on it yet."""
    with ExitStack() as stack:
        url = stack.enter_context(bench.postgres.database())
        with closing(Fanout(url)) as app:
            app.migrate()
        yield Api(bench, url, stack)
