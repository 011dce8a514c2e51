"""One test's namespace, on the cluster that was named. Nothing here reads the user's own kubeconfig."""

import json
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.fleet import ROOT

CHART = ROOT / "helm/fanout"
RELEASE = "demo"
WORKERS = f"deployment/{RELEASE}-workers"
PATIENCE = 300  # Seconds: enough to pull an image and start Postgres on a small machine.


@dataclass
class Namespace:
    kubeconfig: str
    context: str
    name: str
    database_pod: str = f"{RELEASE}-postgres-0"
    database: str = "fanout"

    def kubectl_command(self, *arguments):
        target = [f"--kubeconfig={self.kubeconfig}", f"--context={self.context}", f"--namespace={self.name}"]
        return ["kubectl", *target, *map(str, arguments)]

    def kubectl(self, *arguments, given=None):
        return _output(self.kubectl_command(*arguments), given)

    def helm(self, *arguments, program="helm", given=None):
        target = [f"--kubeconfig={self.kubeconfig}", f"--kube-context={self.context}", f"--namespace={self.name}"]
        return _output([program, *target, *arguments, f"--timeout={PATIENCE}s"], given)

    def deploy(self, image, values=None, *options, verb="install", program="helm", release=RELEASE, chart=CHART):
        repository, _, tag = image.rpartition(":")
        values = json.dumps({"image": {"repository": repository, "tag": tag}} | (values or {}))
        return self.helm(verb, release, chart, "--wait", "--values=-", *options, program=program, given=values)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def pods(self, component):
        return self.get("pods", f"--selector=app.kubernetes.io/component={component}")["items"]

    def secrets(self):
        found = self.get("secrets", "--selector=app.kubernetes.io/name=fanout")["items"]
        return {each["metadata"]["name"]: each["data"] for each in found}

    def replicas(self):
        return self.get(WORKERS)["spec"]["replicas"]

    def rolled_out(self, *workloads):
        for workload in workloads:
            self.kubectl("rollout", "status", workload, f"--timeout={PATIENCE}s")

    def scale(self, count):
        """Scale the default pool, and wait until that many pods exist and are ready."""
        self.kubectl("scale", WORKERS, f"--replicas={count}")
        self.rolled_out(WORKERS)
        until(lambda: len(self.pods("workers")) == count)

    def fanout(self, *arguments, release=RELEASE):
        return self.kubectl("exec", f"deployment/{release}-api", "--container=api", "--", "fanout", *arguments)

    def submit(self, job, *options, release=RELEASE, **params):
        given = [f"--param={name}:={json.dumps(value)}" for name, value in params.items()]
        return int(self.fanout("submit", job, *given, *options, release=release))

    def execute(self, statement):
        psql = ["psql", "--username=fanout", f"--dbname={self.database}", "--tuples-only", "--no-align"]
        return self.kubectl("exec", self.database_pod, "--", *psql, f"--command={statement}")

    def rows(self, query):
        return json.loads(self.execute(f"SELECT coalesce(json_agg(found), '[]') FROM ({query}) found"))

    def value(self, query):
        [row] = self.rows(query)
        [value] = row.values()
        return value

    def task(self, number):
        [row] = self.rows(f"SELECT state, total, succeeded, failed FROM fanout.task WHERE id = {number}")
        return row

    def task_ids(self):
        """They skip ahead when the database restarts."""
        return [row["id"] for row in self.rows("SELECT id FROM fanout.task ORDER BY id")]

    @contextmanager
    def forwarded(self, target, port):
        """A local address for a pod's port. The API server's proxy will not do, since /metrics asks it for a token."""
        with background(self.kubectl_command("port-forward", target, f":{port}"), stdout=subprocess.PIPE) as process:
            yield process.stdout.readline().split()[2].decode()

    def report(self):
        """What a failure's reader needs."""
        for arguments in (
            ["get", "pods,hpa", "--output=wide"],
            ["get", "events", "--field-selector=type=Warning"],
            ["logs", "--selector=app.kubernetes.io/name=fanout", "--all-containers", "--prefix", "--ignore-errors"],
        ):
            subprocess.run(self.kubectl_command(*arguments))


def completed(total):
    return {"state": "completed", "total": total, "succeeded": total, "failed": 0}


def until(condition):
    """Like `wait_until`, at a pace that suits a condition which starts kubectl."""
    give_up_at = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"gave up after {PATIENCE} s"
        time.sleep(1)
    return value


@contextmanager
def background(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def _output(command, given):
    done = subprocess.run(command, input=given or "", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
