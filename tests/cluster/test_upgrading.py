"""From the last release's image and chart to today's under one running task, and back with a backup."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fanout_core.model.version import VERSION
from tests.cluster.namespace import CHART, RELEASE, completed, until
from tests.release import released

pytestmark = pytest.mark.timeout(1800)
OLD = released.LAST.version
LONG, SHORT, STEPS = 4, 1000, 2
REPLICAS, GRACE = 4, 5  # From four pods on, Kubernetes' own default would stop an old one at once.

TABLES = """
    CREATE TABLE public.pace AS SELECT 0 AS stage, 2.0::float8 AS seconds;
    CREATE TABLE public.payment (id serial, key text, step int, version text, stage int)"""
VALUES = {
    "app": "paid_jobs:app",
    "volumes": [{"name": "jobs", "configMap": {"name": "jobs"}}],
    "volumeMounts": [{"name": "jobs", "mountPath": "/app"}],
    "workers": {"processes": 1, "threads": 4, "replicas": REPLICAS, "grace": GRACE},
}


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_an_upgrade_pays_for_no_step_twice_and_a_backup_leads_back(cluster, image, released_image, tmp_path, helm):
    cluster.kubectl("create", "configmap", "jobs", f"--from-file={Path(__file__).with_name('paid_jobs.py')}")
    cluster.deploy(released_image, VALUES, program=helm, chart=released.unpack(released.LAST, tmp_path) / "helm/fanout")
    secrets = cluster.secrets()
    assert secrets.keys() == {f"{RELEASE}-api", f"{RELEASE}-postgres"}
    cluster.execute(TABLES)
    task = cluster.submit("paid", long=LONG, short=SHORT, stages=STEPS)
    until(lambda: cluster.value("SELECT count(*) FROM public.payment WHERE key LIKE 'long%'") == LONG)
    inside = ["exec", cluster.database_pod, "--"]
    cluster.kubectl(*inside, "pg_dump", "-U", "fanout", "-Fc", "-n", "fanout", "--file=/tmp/dump")

    def pods(of):
        every = cluster.pods("workers") + cluster.pods("api")
        return [pod for pod in every if pod["spec"]["containers"][0]["image"] == of]

    def draining():
        begun = [
            pod
            for pod in pods(image)
            if "running" in pod["status"].get("initContainerStatuses", [{}])[0].get("state", {})
        ]
        return any(
            "paid.child" in cluster.kubectl("logs", pod["metadata"]["name"], "--container=migrate") for pod in begun
        )

    repository, _, tag = image.rpartition(":")
    settings = [f"--set=image.repository={repository}", f"--set-string=image.tag={tag}", "--wait"]
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(
            cluster.helm, "upgrade", RELEASE, CHART, "--reset-then-reuse-values", *settings, program=helm
        )
        until(draining)
        until(lambda: cluster.value("SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL") == LONG)
        assert [pod["metadata"].get("deletionTimestamp") for pod in pods(released_image)] == [None] * (REPLICAS + 1)
        submitted = cluster.submit("paid", long=0, short=0, stages=0)
        cluster.execute("UPDATE public.pace SET stage = 1")
        upgrade.result()

    until(lambda: not pods(released_image))
    assert [each["restartCount"] for pod in pods(image) for each in pod["status"]["containerStatuses"]] == [0] * (
        REPLICAS + 1
    )
    until(lambda: cluster.task(submitted) == completed(0))
    cluster.execute("UPDATE public.pace SET seconds = 0")
    until(lambda: cluster.task(task)["state"] != "processing")

    assert cluster.task(task) == completed(LONG + SHORT)
    assert cluster.rows("SELECT state, attempts, count(*) FROM fanout.item GROUP BY 1, 2") == [
        {"state": "succeeded", "attempts": 1, "count": LONG + SHORT}
    ]
    assert cluster.rows("SELECT key, step FROM public.payment GROUP BY 1, 2 HAVING count(*) > 1") == []
    assert cluster.value("SELECT count(*) FROM public.payment") == LONG * STEPS + SHORT * 2
    receipts = cluster.rows("SELECT key, array_agg(id ORDER BY step) AS ids FROM public.payment GROUP BY key")
    results = map(json.loads, cluster.fanout("results", task).splitlines())
    assert {item["key"]: item["result"] for item in results} == {row["key"]: row["ids"] for row in receipts}
    payers = cluster.rows("SELECT DISTINCT split_part(key, '-', 1) AS kind, version FROM public.payment")
    assert {tuple(row.values()) for row in payers} == {("long", OLD), ("short", OLD), ("short", VERSION)}
    assert cluster.secrets() == secrets

    # The way back, as docs/operations.md gives it.
    everything = ["scale", "deployment", f"--selector=app.kubernetes.io/instance={RELEASE}"]
    cluster.kubectl(*everything, "--replicas=0")
    until(lambda: not pods(image))
    cluster.execute("DROP SCHEMA IF EXISTS fanout CASCADE")
    cluster.kubectl(*inside, "pg_restore", "-U", "fanout", "-d", "fanout", "--single-transaction", "/tmp/dump")
    assert cluster.task(task)["state"] == "processing"
    cluster.execute("TRUNCATE public.payment")
    cluster.helm("rollback", RELEASE, "--wait", *(["--force-conflicts"] if helm == "helm" else []), program=helm)
    until(lambda: cluster.task(task)["state"] != "processing")
    assert cluster.task(task) == completed(LONG + SHORT)
    assert cluster.rows("SELECT DISTINCT version FROM public.payment") == [{"version": OLD}]
    assert cluster.secrets() == secrets
    assert len(cluster.fanout("results", task).splitlines()) == LONG + SHORT
