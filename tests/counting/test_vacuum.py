"""Workers clear settled messages out of the queue, and take one process of the server to do it."""

from contextlib import closing

import pytest
from structlog.testing import capture_logs

from fanout_core import Fanout
from fanout_core.store.operation import workers
from fanout_core.supervisor.inline import inline_worker
from tests.support.postgres import query, throwaway_server
from tests.support.waiting import wait_until

# Every index is then large enough for a parallel vacuum, and the log names each process that the server starts for one.
SETTINGS = {"autovacuum": "off", "min_parallel_index_scan_size": 0, "log_min_messages": "debug1"}


def test_a_worker_vacuums_the_queue_with_no_parallel_workers(monkeypatch):
    monkeypatch.setattr(workers, "_DEAD_ROWS_TO_VACUUM", 100)
    with throwaway_server(**SETTINGS) as server, closing(Fanout(server.url)) as app:
        app.migrate()
        job = app.job("work")(lambda item, ctx: None)
        with inline_worker(app):
            assert job.submit(range(1000)).wait(60).succeeded == 1000
            wait_until(lambda: query(server.url, "SELECT pg_stat_get_vacuum_count('fanout.queue'::regclass)")[0][0])
        assert [line for line in server.log_text().splitlines() if "parallel worker" in line] == []


@pytest.mark.slow
def test_a_vacuum_that_fails_is_logged_and_tried_again(monkeypatch):
    slow = {"autovacuum": "off", "vacuum_cost_delay": 100, "vacuum_cost_limit": 1}
    end_it = "SELECT pg_terminate_backend(pid) FROM pg_stat_progress_vacuum"
    with throwaway_server(**slow) as server, closing(Fanout(server.url)) as app, capture_logs() as lines:
        app.migrate()
        job = app.job("work")(lambda item, ctx: None)
        with inline_worker(app):
            assert job.submit(range(1000)).wait(60).succeeded == 1000
            monkeypatch.setattr(workers, "_DEAD_ROWS_TO_VACUUM", 100)
            wait_until(lambda: query(server.url, end_it))
            [failure] = wait_until(lambda: [line for line in lines if line["event"] == "vacuum_failed"])
            assert failure["error"].startswith("the database did not answer")
            wait_until(lambda: query(server.url, "SELECT 1 FROM pg_stat_progress_vacuum"), timeout=60)
