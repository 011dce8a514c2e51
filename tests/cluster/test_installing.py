"""Installing, upgrading and reinstalling, with Helm and without."""

import json
import os
import secrets
from pathlib import Path

import pytest

from tests.cluster.namespace import CHART, PATIENCE, RELEASE, WORKERS, completed, until
from tests.support.fleet import ROOT

pytestmark = pytest.mark.timeout(900)
OFF = {"enabled": False}


def external_database(cluster, image, host="outside-postgres"):
    """Start a server outside the release, with an account that is no superuser. Returns the values that name it."""
    cluster.deploy(image, {"workers": OFF, "api": OFF, "sweeper": OFF}, release="outside")
    cluster.database_pod, password = "outside-postgres-0", secrets.token_hex()
    cluster.execute(f"CREATE ROLE tenant LOGIN PASSWORD '{password}'")
    cluster.execute("CREATE DATABASE tenant OWNER tenant")
    cluster.database = "tenant"
    url = f"postgres://tenant:{password}@{host}/tenant"
    cluster.kubectl("create", "secret", "generic", "mine", f"--from-literal=url={url}")
    return {"database": {"existingSecret": "mine"}}


@pytest.mark.parametrize(
    ("helm", "database", "replicas"),
    [("helm", "bundled", None), ("helm", "external", 1), ("helm3", "bundled", 1), ("helm3", "external", None)],
)
def test_an_upgrade_keeps_the_secrets_the_data_and_the_scale(cluster, image, helm, database, replicas):
    values = external_database(cluster, image) if database == "external" else {}
    values |= {"workers": {"replicas": replicas}} if replicas else {}
    cluster.deploy(image, values, program=helm)
    cluster.helm("test", RELEASE, "--logs", program=helm)
    assert cluster.task(1) == completed(100)
    before = cluster.secrets()
    assert (f"{RELEASE}-postgres" in before) == (database == "bundled")
    assert not cluster.get("roles,rolebindings,jobs", "--selector=app.kubernetes.io/component=secrets")["items"]
    cluster.scale(2)

    # Each change replaces pods: the first Fanout's, and the second the bundled database's.
    values |= {"caps": {"synthetic": 7}, "postgres": {"parameters": {"work_mem": "8MB"}}}
    cluster.deploy(image, values, verb="upgrade", program=helm)
    assert cluster.replicas() == 2
    assert cluster.secrets() == before
    cluster.rolled_out(WORKERS, f"deployment/{RELEASE}-api")
    cluster.helm("test", RELEASE, program=helm)
    assert [cluster.task(number) for number in cluster.task_ids()] == [completed(100)] * 2
    caps = {queue["name"]: queue["concurrency"] for queue in json.loads(cluster.fanout("queues", "--json"))}
    assert caps["synthetic"] == 7

    if replicas:
        # Helm 4 does not take back a field that kubectl has changed unless it is told to.
        force = ["--force-conflicts"] if helm == "helm" else []
        cluster.deploy(image, values | {"workers": {"replicas": 0}}, *force, verb="upgrade", program=helm)
        assert cluster.replicas() == 0


def test_what_helm_template_renders_can_be_applied_again_and_again(cluster, image):
    """As Argo CD does, with no look at the cluster. The second time, the values ask for one more token."""
    repository, _, tag = image.rpartition(":")
    render = ["template", RELEASE, CHART, "--skip-tests", f"--set=image.repository={repository},image.tag={tag}"]

    def sync(*options):
        cluster.kubectl("apply", "--filename=-", given=cluster.helm(*render, *options))
        cluster.rolled_out(WORKERS, f"deployment/{RELEASE}-api")
        cluster.kubectl("delete", f"job/{RELEASE}-secrets")
        return cluster.secrets()

    first, second = sync(), sync("--set=api.readTokenKey=read")
    read = second[f"{RELEASE}-api"].pop("read")
    assert first == second
    assert len({read, first[f"{RELEASE}-api"]["token"], first[f"{RELEASE}-postgres"]["password"]}) == 3
    assert cluster.task(cluster.submit("synthetic", "--watch", count=5)) == completed(5)


def test_a_sidecar_is_the_only_way_to_the_database(cluster, image):
    """The URL names the pod's own address. The proxy, which comes in `extraObjects`, is slow to start."""
    values = external_database(cluster, image, host="127.0.0.1:6432")
    script = {"proxy.py": Path(__file__).with_name("proxy.py").read_text()}
    proxy = {
        "name": "proxy",
        "image": image,
        "command": ["tini", "--", "python", "/proxy/proxy.py", "6432", "outside-postgres"],
        "volumeMounts": [{"name": "proxy", "mountPath": "/proxy"}],
        "startupProbe": {
            "exec": {"command": ["bash", "-c", "</dev/tcp/127.0.0.1/6432"]},
            "periodSeconds": 1,
            "failureThreshold": 120,
        },
    }
    named = {"name": "{{ .Release.Name }}-proxy"}
    values |= {
        "sidecars": [proxy],
        "extraObjects": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": named, "data": script}],
        "volumes": [{"name": "proxy", "configMap": {"name": f"{RELEASE}-proxy"}}],
        "workers": {"processes": 1},
    }
    cluster.deploy(image, values)
    cluster.helm("test", RELEASE, "--logs")
    assert cluster.task(1) == completed(100)

    cluster.kubectl("create", "job", "sweep", f"--from=cronjob/{RELEASE}-sweeper")
    cluster.kubectl("wait", "job/sweep", "--for=condition=Complete", f"--timeout={PATIENCE}s")
    assert not cluster.get("job/sweep")["status"].get("failed")
    assert cluster.value("SELECT count(finished_at) FROM fanout.sweep") >= 1

    # The proxy outlasts a worker that drains, so what was running is stored.
    task = cluster.submit("synthetic", count=4, seconds=20)
    until(lambda: cluster.value("SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL AND position >= 0") == 4)
    cluster.scale(0)
    assert cluster.task(task) == completed(4)


def test_a_reinstall_finds_its_data_and_helm_test_can_fail(cluster, image):
    cluster.deploy(image)
    task = cluster.submit("synthetic", "--watch", count=5)
    cluster.helm("uninstall", RELEASE, "--wait", "--cascade=foreground")
    cluster.deploy(image, {"test": {"params": {"fail_rate": 0.5}}})
    assert cluster.task(task) == completed(5)
    with pytest.raises(AssertionError, match=f"{RELEASE}-test-task"):
        cluster.helm("test", RELEASE)
    assert cluster.task(cluster.task_ids()[1])["failed"] > 0


def test_the_plain_manifests_run_a_task_and_leave_the_scale_alone(cluster, image, tmp_path):
    name, _, tag = image.rpartition(":")
    overlay = {
        "resources": [os.path.relpath(ROOT / "k8s", tmp_path)],
        "images": [{"name": "fanout", "newName": name, "newTag": tag}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    # With characters that a URL could not hold.
    literals = [f"--from-literal={key}={secrets.token_hex()}/@%+=" for key in ("password", "token")]
    cluster.kubectl("create", "secret", "generic", "fanout", *literals)
    cluster.kubectl("apply", "-k", tmp_path)
    cluster.rolled_out("deployment/fanout-workers", "deployment/fanout-api")
    cluster.database_pod = "fanout-postgres-0"
    assert cluster.task(cluster.submit("synthetic", "--watch", release="fanout")) == completed(100)

    cluster.kubectl("scale", "deployment/fanout-workers", "--replicas=0")
    cluster.kubectl("apply", "-k", tmp_path)
    assert cluster.get("deployment/fanout-workers")["spec"]["replicas"] == 0


def test_the_cronjob_sweeps_and_a_pool_reads_mounted_documents(cluster, image):
    cluster.kubectl("create", "configmap", "documents", "--from-literal=a.txt=first", "--from-literal=b.txt=second")
    reader = {
        "queues": ["extract"],
        "processes": 1,
        "volumes": [{"name": "documents", "configMap": {"name": "documents"}}],
        "volumeMounts": [{"name": "documents", "mountPath": "/documents"}],
    }
    cluster.deploy(image, {"workers": OFF, "pools": {"reader": reader}, "sweeper": {"schedule": "* * * * *"}})
    results = cluster.fanout("results", cluster.submit("extract_documents", "--watch", folder="."))
    texts = {item["key"]: item["result"]["text"] for item in map(json.loads, results.splitlines())}
    assert texts == {"a.txt": "first", "b.txt": "second"}

    succeeded = "--for=jsonpath={.status.lastSuccessfulTime}"
    cluster.kubectl("wait", f"cronjob/{RELEASE}-sweeper", succeeded, f"--timeout={PATIENCE}s")
    assert cluster.value("SELECT count(finished_at) FROM fanout.sweep") == 1


def test_an_image_with_a_users_own_jobs(cluster, jobs_image):
    cluster.kubectl("create", "secret", "generic", "keys", "--from-literal=GREETING=Hello")
    workers = {"envFrom": [{"secretRef": {"name": "keys"}}]}
    cluster.deploy(jobs_image, {"workers": workers, "test": {"job": "greet", "params": {"count": 2}}})
    cluster.helm("test", RELEASE)
    results = [json.loads(line)["result"] for line in cluster.fanout("results", 1).splitlines()]
    assert results == ["Hello, 0", "Hello, 1"]


def test_a_restored_backup_carries_on_with_its_open_task(cluster, image):
    cluster.deploy(image)
    task = cluster.submit("synthetic", count=200, seconds=1)
    until(lambda: cluster.task(task)["succeeded"])
    inside = ["exec", cluster.database_pod, "--"]
    cluster.kubectl(*inside, "pg_dump", "-U", "fanout", "-Fc", "-n", "fanout", "--file=/tmp/dump")

    everything = ["scale", "deployment", f"--selector=app.kubernetes.io/instance={RELEASE}"]
    cluster.kubectl(*everything, "--replicas=0")
    until(lambda: not cluster.pods("workers") and not cluster.pods("api"))
    cluster.execute("DROP SCHEMA fanout CASCADE")
    cluster.kubectl(*inside, "pg_restore", "-U", "fanout", "-d", "fanout", "--single-transaction", "/tmp/dump")
    assert cluster.task(task)["state"] == "processing"
    cluster.kubectl(*everything, "--replicas=1")
    until(lambda: cluster.task(task)["state"] != "processing")
    assert cluster.task(task) == completed(200)
