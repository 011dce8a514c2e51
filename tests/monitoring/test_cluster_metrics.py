"""The server's metrics and the overview, against states that are built a step at a time."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import get_args

import psycopg2
import pytest

from fanout_core import Fanout
from fanout_core.api import operating
from fanout_core.model.stall import StallCause
from fanout_core.model.states import Outcome
from fanout_core.store.operation import overview, workers
from fanout_core.telemetry.cluster import ClusterCollector
from tests.support.by_hand import HandWorker
from tests.support.metrics import collect
from tests.support.postgres import query
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

AWAY = {"fanout_database_up": 0}


def test_every_metric_of_a_busy_queue(app, job, worker, collector, url):
    job.submit([])
    worker.dispatch()
    job.submit([1]).cancel()
    job.submit([1]).pause()
    job.submit(range(20))
    worker.dispatch()
    done, retried = worker.settle_and_claim(free_threads=2)
    running = worker.settle_and_claim(
        [done, retried._replace(outcome=Outcome.RETRY, payload="no", delay=3600)], free_threads=3
    )
    job.submit(range(7))
    assert worker.ask_limit("api", *running, cost=5) == 1
    query(url, "UPDATE fanout.queue SET mtime = now() - interval '2 hours' WHERE position = 19")
    query(url, "UPDATE fanout.clock SET moved_at = now() - interval '1 hour'")

    states = {"pending": 1, "processing": 1, "paused": 1, "cancelling": 0, "completed": 1, "failed": 0, "cancelled": 1}
    assert collect(collector) == {
        "fanout_database_up": 1,
        "fanout_queue_cap{queue=work}": 4,
        "fanout_queue_ready{queue=work}": 15,
        "fanout_queue_delayed{queue=work}": 1,
        "fanout_queue_running{queue=work}": 3,
        "fanout_queue_control{queue=work}": 1,
        "fanout_queue_items_left{queue=work}": 26,
        "fanout_queue_demand{queue=work}": 5,
        "fanout_queue_oldest_wait_seconds{queue=work}": pytest.approx(7200, abs=300),
        "fanout_queue_stalled_seconds{queue=work}": pytest.approx(3600, abs=300),
        "fanout_queue_workers{queue=work}": 1,
        "fanout_queue_threads{queue=work}": 8,
        **{f"fanout_tasks{{queue=work,state={state}}}": number for state, number in states.items()},
        "fanout_limit_concurrency{limit=api}": 2,
        "fanout_limit_running{limit=api}": 1,
        "fanout_limit_waiting{limit=api}": 2,
        "fanout_limit_shut_seconds{limit=api}": 0,
        "fanout_limit_found_rate{limit=api}": math.inf,
        "fanout_limit_groups{limit=api}": 0,
        "fanout_limit_held{limit=api,reason=outage}": 0,
        "fanout_limit_held{limit=api,reason=throttled}": 0,
        "fanout_limit_outage_seconds{limit=api}": 0,
        "fanout_limit_next_probe_seconds{limit=api}": 0,
        "fanout_limit_rate{limit=api}": 2,
        "fanout_limit_spent_total{limit=api}": 5,
        "fanout_workers{state=active}": 1,
        "fanout_workers{state=draining}": 0,
        **{f"fanout_workers_stalled{{cause={cause}}}": 0 for cause in get_args(StallCause)},
        "fanout_worker_threads": 8,
        "fanout_reclaimed_workers_total": 0,
        "fanout_reclaimed_claims_total": 0,
        "fanout_sweeper_last_run_timestamp_seconds": 0,
    }
    [seen] = overview.workers(app.backend.db)
    assert (seen.id, seen.queues, seen.running) == (str(worker.owner.worker), ["work"], 3)


def test_an_idle_queue_has_waited_for_nothing_and_no_bound_is_infinite(app, worker, collector):
    operating.set_queue(app, "work", None)
    operating.set_limit(app, "api", concurrency=None, rate=None)
    metrics = collect(collector)
    assert metrics["fanout_queue_oldest_wait_seconds{queue=work}"] == 0
    assert metrics["fanout_queue_stalled_seconds{queue=work}"] == 0
    assert metrics["fanout_queue_cap{queue=work}"] == math.inf
    assert metrics["fanout_limit_concurrency{limit=api}"] == metrics["fanout_limit_rate{limit=api}"] == math.inf


def test_a_limit_forgets_returned_permits_and_old_grants(app, job, worker, url):
    job.submit([1])
    worker.dispatch()
    [claim] = worker.settle_and_claim(free_threads=1)
    worker.ask_limit("api", claim, cost=7)
    worker.ask_limit("api", in_use=1, hold=3600)
    [limit] = overview.limits(app.backend.db)
    assert (limit.running, limit.rate_used, limit.rate, limit.period) == (1, 7, 120, 60)
    assert limit.shut_for == pytest.approx(3600, abs=300)
    worker.settle_and_claim([claim])
    assert overview.limits(app.backend.db)[0].running == 1  # A call may outlive its run.
    worker.ask_limit("api")
    query(url, "UPDATE fanout.limit_window SET at = at - interval '2 minutes'")
    [limit] = overview.limits(app.backend.db)
    assert (limit.running, limit.rate_used, limit.spent) == (0, 0, 7)


def test_draining_and_lost_workers(app, job, worker, collector, url):
    job.submit(range(3))
    worker.dispatch()
    worker.settle_and_claim(free_threads=3)
    workers.renew(worker.db, worker.owner.worker, draining=True, deadline=30)
    metrics = collect(collector)
    assert (metrics["fanout_workers{state=active}"], metrics["fanout_workers{state=draining}"]) == (0, 1)
    assert metrics["fanout_queue_workers{queue=work}"] == metrics["fanout_worker_threads"] == 0
    query(url, "UPDATE fanout.worker SET expires_at = now()")
    assert collect(collector)["fanout_workers{state=draining}"] == 0
    workers.reclaim(worker.db, worker.owner.worker)
    metrics = collect(collector)
    assert (metrics["fanout_reclaimed_workers_total"], metrics["fanout_reclaimed_claims_total"]) == (1, 3)


def test_the_last_sweep_is_reported(fleet, collector, url):
    assert fleet.run("sweep").returncode == 0
    [(ended,)] = query(url, "SELECT finished_at FROM fanout.sweep")
    assert collect(collector)["fanout_sweeper_last_run_timestamp_seconds"] == pytest.approx(ended.timestamp(), abs=0.01)


def test_closed_tasks_count_for_a_day(job, worker, collector, url):
    old, _ = job.submit([1]), job.submit([1]).cancel()
    old.cancel()
    query(url, "UPDATE fanout.task SET closed_at = now() - interval '25 hours' WHERE id = %s", [old.id])
    assert collect(collector)["fanout_tasks{queue=work,state=cancelled}"] == 1


def test_each_bound_says_where_it_comes_from(app, job, url, monkeypatch):
    def bounds():
        [queue], limits = overview.queues(app.backend.db), overview.limits(app.backend.db)
        return [(queue.concurrency, queue.source), *((each.source, each.rate_source) for each in limits)]

    job.submit([1])
    assert bounds() == [(10, "default")]
    first = HandWorker(app)
    assert bounds() == [(4, "code"), ("code", "code")]

    monkeypatch.setenv("FANOUT_CAPS", '{"work": 6}')
    monkeypatch.setenv("FANOUT_LIMITS", '{"api": {"rate": "1/second"}}')
    deployed = Fanout(url)
    deployed.limit("api", concurrency=2)
    deployed.job("job", queue="work")(lambda item, ctx: None)
    second = HandWorker(deployed)
    assert bounds() == [(6, "deployment"), ("code", "deployment")]

    operating.set_limit(app, "api", concurrency=1)
    for each in (first, second):
        workers.leave(each.db, each.owner.worker)
        each.db.close()
    assert bounds() == [(6, "stored"), ("operator", "stored")]
    operating.set_queue(app, "work", 0)
    assert bounds()[0] == (0, "operator")


def test_replicas_agree(app, job, worker, collector):
    job.submit(range(3))
    worker.dispatch()
    collect(collector)
    worker.settle_and_claim(free_threads=3)
    with closing(ClusterCollector(app.backend.db)) as newcomer:
        assert collect(newcomer) == collect(collector)


@pytest.mark.parametrize("fault", ["refuse", "stall"])
def test_scrapes_report_an_outage_and_its_end(url, fault):
    with (
        Proxy(url) as proxy,
        closing(Fanout(proxy.url)) as app,
        closing(ClusterCollector(app.backend.db, patience=2)) as collector,
        ThreadPoolExecutor(8) as scrapers,
    ):
        assert collect(collector)["fanout_database_up"] == 1
        getattr(proxy, fault)()
        if fault == "refuse":
            proxy.drop()
        assert list(scrapers.map(collect, [collector] * 8)) == [AWAY] * 8
        proxy.resume()
        assert collect(collector)["fanout_database_up"] == 1


def test_a_scrape_behind_a_lock_gives_up_on_the_server_too(app, url):
    blocked = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with closing(ClusterCollector(app.backend.db, patience=0.3)) as collector, closing(psycopg2.connect(url)) as other:
        other.cursor().execute("LOCK fanout.queue")
        assert collect(collector) == AWAY
        wait_until(lambda: not query(url, blocked))


def test_a_database_with_no_schema_is_away(empty_url):
    with closing(Fanout(empty_url)) as app, closing(ClusterCollector(app.backend.unchecked)) as collector:
        assert collect(collector) == AWAY
