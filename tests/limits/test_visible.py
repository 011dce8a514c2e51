"""What holds or slows a limit is shown wherever an operator looks, and can be reopened from there."""

import re
from contextlib import closing

import pytest

from fanout_core.api import operating
from fanout_core.store.operation import overview
from fanout_core.telemetry.cluster import ClusterCollector
from fanout_core.upkeep import diagnose
from tests.sharing.watching import limit
from tests.support.by_hand import HandWorker
from tests.support.metrics import collect
from tests.support.postgres import query
from tests.watching.support import serving


def limit_metrics(app):
    with closing(ClusterCollector(app.backend.db, patience=60)) as collector:
        found = collect(collector)
    return {name.removeprefix("fanout_limit_"): value for name, value in found.items() if "_limit_" in name}


def warnings(app, check):
    return [each.message for each in diagnose(app.backend.db) if each.check == check]


def test_a_hold_its_reason_its_probe_and_the_pace_are_shown(app, url, fleet):
    app.limit("api")
    job, other = (app.job(name)(lambda item, ctx: None) for name in ("ask", "other"))
    worker = HandWorker(app)
    operating.set_limit(app, "api", concurrency=7)
    task = job.submit(range(6))
    runs = worker.settle_and_claim(free_threads=6)
    behind, unrelated = job.submit([0]), other.submit([0])
    worker.meet_outage("api", runs, error="HTTP 503 \x1b[31m")
    query(url, "UPDATE fanout.limit_state SET found_rate = 0.5")

    said = r"held by an outage for \d+ s so far; next probe in 0:\d\d:\d\d; slowed to 30/minute by 429s; last error: "
    soon = pytest.approx(600, abs=120)
    why = task.waiting()
    assert (why.reason, why.limit, why.held, why.next_probe_in, why.found_rate) == ("limit", "api", "outage", soon, 0.5)
    assert re.match(f"6 items waiting on the limit api, which is {said}HTTP 503", why.message)
    assert behind.waiting().message.startswith("waiting behind other tasks on the limit api, which is held")
    assert unrelated.waiting().reason == "queued"
    assert re.search(rf" outage\n\napi is {said}HTTP 503 \\x1b\[31m\n$", fleet.run("limits").stdout)
    assert re.match(f"the limit api is {said}", *warnings(app, "limits"))
    metrics = limit_metrics(app)
    assert (metrics["held{limit=api,reason=outage}"], metrics["held{limit=api,reason=throttled}"]) == (1, 0)
    assert (metrics["next_probe_seconds{limit=api}"], metrics["found_rate{limit=api}"]) == (soon, 0.5)
    assert metrics["outage_seconds{limit=api}"] > 0

    query(url, "UPDATE fanout.limit_state SET probe_at = now()")
    assert "; the next call is a probe;" in limit(app).message
    assert worker.ask_limit("api", *runs) == 1
    assert "; a probe is under way;" in limit(app).message
    query(url, "UPDATE fanout.limit_state SET patient_until = now()")
    assert (limit(app).held, limit(app).outage.next_probe_in) == (None, None)
    assert limit(app).message.startswith("past its patience in an outage of")
    worker.ask_limit("api", *runs, hold=600)
    assert task.waiting().held == "throttled" and "more by a 429 or a Retry-After" in task.waiting().message

    with serving(app) as api:
        [listed] = api.get("/limits").json()
        assert (listed["held"], round(listed["found_rate"], 2), listed["groups"]) == ("throttled", 0.5, [])
        assert listed["outage"]["error"].startswith("HTTP 503")
        assert api.get(f"/tasks/{task.id}").json()["waiting"]["held"] == "throttled"
        assert "not per_group" in api.post("/limits/api/reopen", params={"group": "acme"}).json()["detail"]
        assert [api.post(f"/limits/{path}").status_code for path in ("x/reopen", "api/reopen?group=%00")] == [404, 422]
        reopened = api.post("/limits/api/reopen").json()
    assert [reopened[name] for name in ("held", "outage", "found_rate", "message")] == [None] * 4
    assert (reopened["concurrency"], reopened["source"], warnings(app, "limits")) == (7, "operator", [])

    # An outage that its task left behind holds nobody.
    worker.meet_outage("api", runs)
    worker.ask_limit("api")
    assert limit(app).held == "outage"
    query(
        url,
        "UPDATE fanout.limit_state SET probe_at = now() - interval '1 hour', granted_at = now() - interval '1 hour'",
    )
    assert limit(app).message is None


def test_10000_groups_are_shown_in_bounded_space_and_reopened_one_by_one(app, url, fleet):
    app.queue("default", concurrency=None)
    app.limit("api", rate="100000/second", per_group=True)
    job = app.job("ask")(lambda item, ctx: None)
    worker = HandWorker(app)
    series = limit_metrics(app).keys()
    tasks = []
    for group, key in [("a/b", "api/a/b"), (None, "api/ task 2")]:
        tasks.append(job.submit(range(5), group=group))
        worker.meet_outage(key, worker.settle_and_claim(free_threads=5))
    query(
        url,
        """INSERT INTO fanout.limit_state (limit_key, shut_until, found_rate)
           SELECT 'api/customer ' || n, now() + CASE WHEN n <= 9998 THEN interval '1 hour' ELSE '-1 hour' END, n
           FROM generate_series(1, 10100) n""",
    )

    assert tasks[0].waiting().message.startswith("5 items waiting on the limit api for the group a/b, which is held")
    assert tasks[1].waiting().held == "outage"
    assert job.submit([0], group="fine").waiting().reason == "queued"
    metrics = limit_metrics(app)
    assert metrics.keys() == series
    assert (metrics["held{limit=api,reason=outage}"], metrics["held{limit=api,reason=throttled}"]) == (2, 9998)
    assert (metrics["groups{limit=api}"], metrics["found_rate{limit=api}"]) == (10_000, 1)
    seen = limit(app)
    assert (seen.per_group, seen.held, seen.waiting, seen.spent) == (True, "outage", 10, 10)
    assert [(each.group, each.task) for each in seen.groups[:3]] == [("a/b", None), (None, "2"), ("customer 1", None)]

    lines = fleet.run("limits", "reopen", "api", "--group", "a/b").stdout.splitlines()
    assert lines[4].startswith("api, for task 2, is held by an outage")
    assert lines[4 + overview.GROUPS_SHOWN :] == ["api is held or slowed for 9,979 more of its groups"]
    assert [task.waiting().held for task in tasks] == [None, "outage"]


def test_per_process_and_per_group_are_listed_and_explain_a_wait(app, fleet):
    app.queue("wide", concurrency=100, per_process=4, per_group=2)
    job = app.job("ask", queue="wide")(lambda item, ctx: None)
    worker = HandWorker(app, threads=8)
    grouped, alone = job.submit(range(5), group="acme"), job.submit(range(5))
    assert grouped.waiting().message == "waiting its turn on the queue wide, where each process runs 4 items"
    assert warnings(app, "capacity") == []
    assert len(worker.settle_and_claim(free_threads=8)) == 4

    for task in (grouped, job.submit([0], group="acme")):
        why = task.waiting()
        assert (why.reason, why.message) == ("at_cap", "the group acme is at its cap of 2 on the queue wide")
    assert alone.waiting().message == "this task, as a group of its own, is at its cap of 2 on the queue wide"
    assert job.submit([0], group="other").waiting().reason == "queued"
    assert warnings(app, "capacity") == [
        "the cap of the queue wide is 100, and its workers can run only 4 items at once"
    ]
    assert overview.workers(app.backend.db)[0].places == 12
    header, _, row = (re.split(r"\s\s+", line) for line in fleet.run("queues").stdout.splitlines())
    assert (header[2:5], row[2:5]) == (["per process", "per group", "running"], ["4", "2", "4"])
