"""The autoscalers that the chart renders, and KEDA's query against a real database."""

import math
from contextlib import closing

import pytest

from fanout_core.store.operation import workers
from tests.deploy.chart import EVERYTHING, render
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

BEHAVIOR = EVERYTHING["workers"]["autoscaling"]["behavior"]
KEDA = {"autoscaling": {"mode": "keda"}}


def test_keda_reaches_the_bundled_database_from_another_namespace():
    rendered = render(EVERYTHING)
    assert rendered["ScaledObject/demo-workers-pdf"]["spec"] == {
        "scaleTargetRef": {"name": "demo-workers-pdf"},
        "minReplicaCount": 0,
        "maxReplicaCount": 5,
        "pollingInterval": 10,
        "cooldownPeriod": 300,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": BEHAVIOR}},
        "triggers": [
            {
                "type": "postgresql",
                "metricType": "AverageValue",
                "authenticationRef": {"name": "demo-database"},
                "metadata": {
                    "query": "SELECT fanout.demand(ARRAY['extract', 'ocr'])",
                    "targetQueryValue": "4",
                    "activationTargetQueryValue": "0",
                    "host": "demo-postgres.batch.svc",
                    "port": "5432",
                    "userName": "fanout",
                    "dbName": "fanout",
                    "sslmode": "disable",
                },
            }
        ],
    }
    assert rendered["TriggerAuthentication/demo-database"]["spec"] == {
        "secretTargetRef": [{"parameter": "password", "name": "access", "key": "password"}]
    }


def test_keda_can_have_a_url_of_its_own():
    rendered = render({"workers": KEDA, "database": {"existingSecret": "mine", "kedaUrlKey": "direct"}})
    assert rendered["TriggerAuthentication/demo-database"]["spec"] == {
        "secretTargetRef": [{"parameter": "connection", "name": "mine", "key": "direct"}]
    }
    assert "direct" not in str(rendered["Deployment/demo-workers"])


def test_keda_gets_an_external_database_from_its_secret():
    rendered = render({"workers": KEDA, "database": {"existingSecret": "mine"}})
    [trigger] = rendered["ScaledObject/demo-workers"]["spec"]["triggers"]
    assert trigger["metadata"].keys() == {"query", "targetQueryValue", "activationTargetQueryValue"}
    assert rendered["TriggerAuthentication/demo-database"]["spec"] == {
        "secretTargetRef": [{"parameter": "connection", "name": "mine", "key": "url"}]
    }


def test_an_hpa_gives_each_pod_as_much_demand_as_it_has_threads():
    spec = render(EVERYTHING)["HorizontalPodAutoscaler/demo-workers-load"]["spec"]
    assert (spec["scaleTargetRef"]["name"], spec["minReplicas"]) == ("demo-workers-load", 1)
    [metric] = spec["metrics"]
    assert metric["external"] == {
        "metric": {
            "name": "fanout_queue_demand",
            "selector": {
                "matchLabels": {"release": "demo"},
                "matchExpressions": [{"key": "queue", "operator": "In", "values": ["synthetic"]}],
            },
        },
        "target": {"type": "AverageValue", "averageValue": "16"},
    }


@pytest.fixture
def demand(url):
    """What KEDA would read for a pool of every queue, one of `extract` and `ocr`, and one of `other`."""
    rendered = render(
        {"workers": KEDA, "pools": {"pdf": {"queues": ["extract", "ocr"]}, "idle": {"queues": ["other"]}}}
    )
    scalers = [rendered[f"ScaledObject/demo-workers{pool}"] for pool in ("", "-pdf", "-idle")]
    queries = [scaler["spec"]["triggers"][0]["metadata"]["query"] for scaler in scalers]
    return lambda: [query(url, each)[0][0] for each in queries]


def test_kedas_query_follows_the_work_up_to_the_cap(app, url, demand):
    app.queue("extract", concurrency=5)
    job = app.job("read", queue="extract")(lambda item, ctx: None)
    assert demand() == [0, 0, 0]

    job.submit(range(100))
    assert demand() == [1, 1, 0], "a manager wakes a pool at zero"

    worker = HandWorker(app)
    with closing(worker.db):
        worker.dispatch()
        assert demand() == [5, 5, 0], "a capped backlog buys no idle pods"

        query(url, "UPDATE fanout.queue SET due_at = now() + interval '1 hour'")
        assert demand() == [0, 0, 0], "retries in backoff need no pod"
        query(url, "UPDATE fanout.queue SET due_at = now() WHERE position < 3")
        assert demand() == [3, 3, 0], "due retries wake it"

        query(url, "UPDATE fanout.queue SET due_at = NULL WHERE position < 3")
        assert len(worker.settle_and_claim(free_threads=8)) == 3
        query(url, "UPDATE fanout.worker SET expires_at = now() - interval '1 minute'")
        assert demand() == [3, 3, 0], "a dead worker's claims need a pod to reclaim them"


def test_a_queue_with_per_process_gets_a_process_for_that_many_items_even_from_zero(app, url):
    rendered = render({"workers": KEDA | {"processes": 2, "threads": 8}})
    trigger = rendered["ScaledObject/demo-workers"]["spec"]["triggers"][0]["metadata"]

    def pods():
        return math.ceil(query(url, trigger["query"])[0][0] / int(trigger["targetQueryValue"]))

    app.queue("wide", concurrency=None, per_process=20)
    job = app.job("ask", queue="wide")(lambda item, ctx: None)
    worker = HandWorker(app, threads=8)
    with closing(worker.db):
        job.submit(range(80))
        assert pods() == 2
        job.submit([0])
        assert pods() == 3
        workers.leave(worker.db, worker.owner.worker)
        assert pods() == 3
