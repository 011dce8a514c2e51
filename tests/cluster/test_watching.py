"""Real Prometheus on the pods, and the real HPA on the demand gauge."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.cluster.namespace import RELEASE, WORKERS, until
from tests.cluster.prometheus import QUERIES, scraping
from tests.support import metrics

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def scrape(cluster, tmp_path):
    """Starts a Prometheus on the pods whose annotations ask for it."""
    with ExitStack() as stack:

        def start():
            targets = []
            for pod in cluster.get("pods")["items"]:
                name, notes = pod["metadata"]["name"], pod["metadata"].get("annotations", {})
                if notes.get("prometheus.io/scrape") == "true":
                    address = stack.enter_context(cluster.forwarded(name, notes["prometheus.io/port"]))
                    labels = {"namespace": cluster.name, "__metrics_path__": notes["prometheus.io/path"]}
                    targets.append({"targets": [address], "labels": labels})
            return stack.enter_context(
                scraping({"job_name": "pods", "static_configs": targets}, cluster.name, tmp_path)
            )

        yield start


def test_every_panel_has_data_under_load(cluster, image, scrape):
    cluster.kubectl("create", "configmap", "documents", "--from-literal=a.txt=text")
    workers = {
        "processes": 1,
        "replicas": 2,
        "volumes": [{"name": "documents", "configMap": {"name": "documents"}}],
        "volumeMounts": [{"name": "documents", "mountPath": "/documents"}],
    }
    cluster.deploy(image, {"workers": workers, "api": {"replicas": 2}})
    prometheus = scrape()
    cluster.submit("extract_documents", folder=".")  # It takes a limit, which the other job does not.
    cluster.submit("synthetic", count=20_000, seconds=0.5, fail_rate=0.05)
    # A limit shows on the panel of paces only if it has a rate, and a provider has pushed back.
    until(lambda: cluster.value("SELECT count(*) FROM fanout.limit_state"))
    cluster.execute("UPDATE fanout.allowance SET operator_rate = 10, operator_period = 1 WHERE kind = 'limit'")
    cluster.execute("UPDATE fanout.limit_state SET found_rate = 1")

    numbers, queries = prometheus.numbers, QUERIES
    assert len(queries) > 30
    until(lambda: numbers("sum(up)") == [4])
    with suppress(AssertionError):
        until(lambda: all(numbers(expression) for _, expression in queries))
    assert [title for title, expression in queries if not numbers(expression)] == []

    first = {title: numbers(expression) for title, expression in reversed(queries)}
    assert first["Workers"] == [2], "two API replicas count each worker once"
    assert 0 < first["Items left"][0] < 20_000 and first["Items per second"][0] > 0
    assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
    assert [rule["name"] for rule in prometheus.rules() if rule["state"] == "firing"] == []


@pytest.mark.parametrize(
    ("job", "queue", "cap"), [("nap", "naps", 24), ("wait", "waits", 600)], ids=["threads", "async"]
)
def test_the_hpa_follows_demand_up_to_the_cap_and_down(cluster, jobs_image, job, queue, cap):
    """A pod holds 8 items on its threads, or 200 of the queue with `per_process`. So each cap needs three pods."""
    folder = os.environ.get("FANOUT_TEST_METRICS_DIR")
    if not folder and "external.metrics.k8s.io" not in cluster.kubectl("api-versions"):
        pytest.skip("the cluster has no adapter for external metrics")
    autoscaling = {"mode": "hpa", "maxReplicas": 6, "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}}}
    values = {"workers": {"processes": 1, "threads": 8, "autoscaling": autoscaling}, "caps": {queue: cap}}
    cluster.deploy(jobs_image, values)

    def replicas():
        """First hands the gauge to an adapter that serves files, if the cluster's is one."""
        if folder:
            with cluster.forwarded(f"deployment/{RELEASE}-api", 8000) as address:
                found = metrics.scrape(address.partition(":")[2])
            demand = sum(value for series, value in found.items() if series.startswith("fanout_queue_demand{"))
            (draft := Path(folder, "draft")).write_text(str(int(demand)))
            draft.replace(Path(folder, "fanout_queue_demand"))
        return cluster.replicas()

    assert replicas() == 1
    task = cluster.submit(job, count=20_000)
    until(lambda: replicas() == 3)
    cluster.rolled_out(WORKERS)
    until(lambda: cluster.value("SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL") == cap)
    cluster.deploy(jobs_image, values | {"sweeper": {"keepDays": 30}}, verb="upgrade")
    assert cluster.get(WORKERS)["status"]["readyReplicas"] == replicas() == 3

    cluster.fanout("cancel", task)
    until(lambda: replicas() == 1)
