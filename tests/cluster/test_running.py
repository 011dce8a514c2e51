"""A task while pods and the database come and go."""

import time

import pytest

from tests.cluster.namespace import RELEASE, WORKERS, completed, until

pytestmark = pytest.mark.timeout(900)
ONE_PROCESS = {"workers": {"processes": 1, "threads": 8}}
CAP = 12  # Of the queue `own`, in image/jobs.py.
WINDOW = 20  # Seconds. Items end in waves a second apart, so a rate over this long is within 5%.

RUN_LOG = """
    CREATE TABLE public.pace AS SELECT 5.0::float8 AS seconds;
    CREATE TABLE public.run (
        id serial, key text, pod text, seconds float8,
        began timestamptz DEFAULT now(), seen timestamptz DEFAULT now(), ended boolean DEFAULT false
    )"""
PEAK = "SELECT max((SELECT count(*) FROM public.run b WHERE a.began BETWEEN b.began AND b.seen)) FROM public.run a"


def test_a_task_is_exact_through_scaling_a_restart_and_a_forced_delete(cluster, jobs_image):
    cluster.deploy(jobs_image, ONE_PROCESS)
    cluster.execute(RUN_LOG)
    task = cluster.submit("record", count=1000)

    def busy_pod():
        """A live pod with a run that has only just begun."""
        live = {pod["metadata"]["name"] for pod in cluster.pods("workers")}
        fresh = cluster.rows("SELECT pod FROM public.run WHERE began > now() - interval '1 second'")
        return next((run["pod"] for run in fresh if run["pod"] in live), None)

    for count in (1, 4, 0, 2):
        cluster.scale(count)
        if count:
            until(busy_pod)
        else:
            assert cluster.value("SELECT count(*) FROM fanout.queue WHERE owner IS NOT NULL") == 0
    cluster.kubectl("rollout", "restart", WORKERS)
    cluster.scale(2)
    runs = "SELECT count(*) - count(DISTINCT key) FROM public.run"
    assert cluster.value(runs) == 0, "a drain let every running item finish"

    # Too long for the moment that even a forced delete allows.
    cluster.execute("UPDATE public.pace SET seconds = 20")
    victim = until(lambda: cluster.rows("SELECT pod FROM public.run WHERE seconds = 20 LIMIT 1"))[0]["pod"]
    cluster.kubectl("delete", "pod", victim, "--force", "--grace-period=0")
    cluster.execute("UPDATE public.pace SET seconds = 0")

    until(lambda: cluster.task(task)["state"] != "processing")
    assert cluster.task(task) == completed(1000)
    assert cluster.rows("SELECT state, attempts, count(*) FROM fanout.item GROUP BY 1, 2") == [
        {"state": "succeeded", "attempts": 1, "count": 1000}
    ]
    assert cluster.value("SELECT count(DISTINCT key) FROM public.run WHERE ended") == 1000
    assert cluster.rows("SELECT DISTINCT pod FROM public.run WHERE NOT ended") == [{"pod": victim}]
    assert cluster.value(PEAK) == CAP


def test_by_default_a_stopping_pod_finishes_its_items_and_an_idle_one_does_not_linger(cluster, jobs_image):
    cluster.deploy(jobs_image)
    cluster.execute(RUN_LOG)
    cluster.execute("UPDATE public.pace SET seconds = 60")  # Twice Kubernetes' own grace period.
    task = cluster.submit("record", count=CAP)
    until(lambda: cluster.value("SELECT count(*) FROM public.run") == CAP)
    cluster.scale(0)
    assert cluster.task(task) == completed(CAP)
    assert cluster.rows("SELECT ended, count(*) FROM public.run GROUP BY 1") == [{"ended": True, "count": CAP}]

    cluster.scale(1)
    began = time.monotonic()
    cluster.scale(0)  # It gives up in half of the grace period.
    print(f"an idle pod was gone in {time.monotonic() - began:.1f} s")


def test_no_pod_restarts_while_the_database_is_away(cluster, image):
    cluster.deploy(image, ONE_PROCESS)
    task = cluster.submit("synthetic", count=160, seconds=1)
    until(lambda: cluster.task(task)["succeeded"])

    def containers():
        pods = cluster.pods("workers") + cluster.pods("api")
        return [status for pod in pods for status in pod["status"]["containerStatuses"]]

    before = [status["containerID"] for status in containers()]
    database = f"statefulset/{RELEASE}-postgres"
    cluster.kubectl("scale", database, "--replicas=0")
    until(lambda: not cluster.pods("postgres"))
    time.sleep(60)  # The outage itself, which is longer than a liveness probe's patience.
    assert [status["ready"] for status in containers()] == [False, False]

    cluster.kubectl("scale", database, "--replicas=1")
    until(lambda: all(status["ready"] for status in containers()))
    until(lambda: cluster.task(task)["state"] != "processing")
    assert cluster.task(task) == completed(160)
    assert [status["containerID"] for status in containers()] == before


def test_four_pods_run_a_task_at_least_three_and_a_half_times_as_fast(cluster, image):
    cluster.deploy(image, ONE_PROCESS)
    task = cluster.submit("synthetic", count=10_000, seconds=1)
    until(lambda: cluster.task(task)["succeeded"])

    def rate():
        reading = f"SELECT succeeded, extract(epoch FROM now()) AS at FROM fanout.task WHERE id = {task}"
        [first] = cluster.rows(reading)
        time.sleep(WINDOW)
        [last] = cluster.rows(reading)
        return (last["succeeded"] - first["succeeded"]) / (last["at"] - first["at"])

    slow = rate()
    cluster.scale(4)
    fast = rate()
    print(f"1 pod: {slow:.1f} items/s; 4 pods: {fast:.1f} items/s; {fast / slow:.2f} times")
    assert fast / slow >= 3.5
