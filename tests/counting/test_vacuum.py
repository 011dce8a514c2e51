"""Workers clear settled messages out of the queue, and take one process of the server to do it."""

from contextlib import closing

from fanout_core import Fanout
from fanout_core.store import workers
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
