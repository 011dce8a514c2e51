"""What the chart renders. tests/cluster/ installs it."""

import json

import kubernetes_validate
import pytest
import yaml

from fanout_core.model.settings import load_settings
from tests.deploy.chart import CHART, EVERYTHING, container, environment, objects, output, pod, render, run
from tests.support.fleet import ROOT

EXTERNAL = {"database": {"existingSecret": "mine", "listenUrlKey": "direct"}}
VALUES = {"defaults": {}, "everything": EVERYTHING, "external": EVERYTHING | EXTERNAL}
# No schema for these is at hand, so tests of their own spell them out.
CUSTOM_KINDS = {"ScaledObject", "TriggerAuthentication", "PodMonitor", "PrometheusRule", "HTTPRoute"}
KUBERNETES = "1.34"

each_values = pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)


@pytest.mark.slow
@each_values
@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_it_lints(helm, values):
    output(helm, "lint", "--strict", CHART, "--values=-", given=json.dumps(values))


@pytest.mark.slow
@each_values
def test_helm_3_and_4_render_the_same(values):
    old, new = (render(values, helm=helm) for helm in ("helm3", "helm"))
    assert old == new


@each_values
def test_two_renders_are_the_same_and_hold_no_secret(values):
    first, second = (output("helm", "template", "demo", CHART, "--values=-", given=json.dumps(values)) for _ in "12")
    assert first == second
    assert not any(name.startswith("Secret/") for name in objects(first))


@each_values
def test_objects_fit_the_kubernetes_schemas(values):
    for each in render(values).values():
        if each["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(each, KUBERNETES, strict=True)


@each_values
def test_every_pod_is_restricted(values):
    specs = [template["spec"] for each in render(values).values() if (template := pod(each))]
    assert len(specs) >= 6
    for spec in specs:
        makes_secrets = spec.get("serviceAccountName") == "demo-secrets"
        assert spec["automountServiceAccountToken"] is makes_secrets and spec["enableServiceLinks"] is False
        assert spec["securityContext"]["runAsNonRoot"]
        assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        for each in spec["containers"] + spec.get("initContainers", []):
            assert each["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
            if makes_secrets:
                continue
            mounts = {mount["name"]: mount["mountPath"] for mount in each["volumeMounts"]}
            assert mounts["tmp"] == "/tmp"
            assert mounts.keys() <= {"data", *(volume["name"] for volume in spec["volumes"])}


def test_each_selector_takes_its_own_pods_and_no_others():
    rendered = render(EVERYTHING)
    pods = {name: pod(each)["metadata"]["labels"] for name, each in rendered.items() if pod(each)}
    for name, each in rendered.items():
        if selector := each["kind"] != "PodMonitor" and each.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            taken = [owner.partition("/")[2] for owner, labels in pods.items() if wanted <= labels.items()]
            assert taken == [each["metadata"]["name"]], name


def test_the_defaults():
    rendered = render(None, "--skip-tests")
    assert rendered.keys() == {
        *(f"{kind}/demo-workers" for kind in ("Deployment", "PodDisruptionBudget")),
        *(f"{kind}/demo-api" for kind in ("Deployment", "PodDisruptionBudget", "Service")),
        *(f"{kind}/demo-postgres" for kind in ("StatefulSet", "Service")),
        *(f"{kind}/demo-secrets" for kind in ("Job", "ServiceAccount", "Role", "RoleBinding")),
        "CronJob/demo-sweeper",
    }
    workers, sweeper = rendered["Deployment/demo-workers"], rendered["CronJob/demo-sweeper"]["spec"]
    assert "replicas" not in workers["spec"]
    assert environment(workers).keys().isdisjoint({"FANOUT_APP", "FANOUT_API_TOKEN"})
    assert (sweeper["schedule"], sweeper["concurrencyPolicy"]) == ("*/10 * * * *", "Forbid")
    assert environment(workers)["FANOUT_GRACE"] == str(int(load_settings().grace))
    assert pod(workers)["spec"]["terminationGracePeriodSeconds"] == load_settings().grace + 10


@pytest.mark.parametrize(
    ("values", "made"),
    [
        ({}, {"demo-api": ["token"], "demo-postgres": ["password"]}),
        ({"api": {"readTokenKey": "read"}} | EXTERNAL, {"demo-api": ["token", "read"]}),
        ({"api": {"existingSecret": "mine"}, "postgres": {"passwordKey": "pw"}}, {"demo-postgres": ["pw"]}),
    ],
)
def test_a_hook_may_touch_only_the_secrets_that_it_makes(values, made):
    rendered = render(values)
    assert json.loads(container(rendered["Job/demo-secrets"])["command"][-1]) == made
    [rule] = rendered["Role/demo-secrets"]["rules"]
    assert rule["resourceNames"] == sorted(made)


def test_the_hook_needs_nothing_that_the_release_has_yet_to_make():
    spec = pod(render(EVERYTHING | {"api": {}})["Job/demo-secrets"])["spec"]
    assert spec.keys().isdisjoint({"volumes", "initContainers"})
    assert spec["containers"][0].keys().isdisjoint({"env", "envFrom"})
    assert (spec["imagePullSecrets"], spec["nodeSelector"]) == ([{"name": "pull"}], {"workload": "batch"})


def test_sidecars_start_first_in_every_pod_that_runs_fanout():
    started = {
        name.partition("/demo-")[2]: [(c["name"], c.get("restartPolicy")) for c in template["spec"]["initContainers"]]
        for name, each in render(EVERYTHING).items()
        if (template := pod(each)) and "initContainers" in template["spec"]
    }
    proxy, migrate = ("proxy", "Always"), ("migrate", None)
    serving = {name: [proxy, migrate] for name in ("workers", "workers-pdf", "workers-load", "api")}
    assert started == serving | {name: [proxy] for name in ("sweeper", "test-api", "test-task")}


def test_a_sidecar_may_differ_in_its_security_context_and_needs_a_kubernetes_that_has_sidecars():
    values = {"sidecars": [{"name": "a", "image": "a", "securityContext": {"readOnlyRootFilesystem": False}}]}
    sidecar, migrate = pod(render(values)["Deployment/demo-api"])["spec"]["initContainers"]
    assert sidecar["securityContext"] == migrate["securityContext"] | {"readOnlyRootFilesystem": False}
    assert migrate["securityContext"]["readOnlyRootFilesystem"]
    refused = run("helm", "template", "demo", CHART, "--kube-version=1.28.9", "--values=-", given=json.dumps(values))
    assert refused.returncode == 1 and "sidecars need Kubernetes 1.29" in refused.stderr


def test_extra_objects_are_templates():
    rendered = render(EVERYTHING)
    assert rendered["ServiceAccount/jobs"]["metadata"]["namespace"] == "batch"
    assert rendered["ConfigMap/shared"]["metadata"]["labels"]["app.kubernetes.io/instance"] == "demo"


def test_the_route_leads_to_the_api_and_lets_streams_run():
    assert render(EVERYTHING)["HTTPRoute/demo-api"]["spec"] == {
        "parentRefs": [{"name": "public", "namespace": "gateways"}],
        "hostnames": ["fanout.example.com"],
        "rules": [
            {
                "matches": [{"path": {"type": "PathPrefix", "value": "/"}}],
                "backendRefs": [{"group": "", "kind": "Service", "name": "demo-api", "port": 8080, "weight": 1}],
                "timeouts": {"request": "0s"},
            }
        ],
    }


def test_a_rollout_stops_no_old_pod_and_does_not_give_up_while_a_migration_drains():
    specs = [each["spec"] for each in render({}).values() if each["kind"] == "Deployment"]
    assert len(specs) == 2
    for spec in specs:
        assert spec["strategy"] == {"rollingUpdate": {"maxUnavailable": 0}} and spec["progressDeadlineSeconds"] > 3600
        [migrate] = spec["template"]["spec"]["initContainers"]
        assert migrate["args"][0] == "migrate" and not any(name.endswith("Probe") for name in migrate)
    own = render({"workers": {"strategy": {"type": "Recreate"}}})
    assert {"type": "Recreate"} in [each["spec"]["strategy"] for each in own.values() if each["kind"] == "Deployment"]


def test_a_pool_inherits_what_it_does_not_set():
    rendered = render(EVERYTHING)
    default, pdf = rendered["Deployment/demo-workers"], rendered["Deployment/demo-workers-pdf"]
    assert container(pdf)["args"] == ["worker", "--port=8000", "--processes=4", "--threads=1", "--queues=extract,ocr"]
    assert (container(default)["image"], container(pdf)["image"]) == ("team/jobs:20260101", "team/jobs:gpu")
    assert pod(pdf)["spec"]["nodeSelector"] == {"workload": "batch"}
    assert container(pdf)["envFrom"] == [{"configMapRef": {"name": "shared"}}, {"secretRef": {"name": "llm"}}]
    assert "tolerations" in pod(default)["spec"] and "tolerations" not in pod(pdf)["spec"]
    assert "PodDisruptionBudget/demo-workers-pdf" not in rendered
    assert default["spec"]["replicas"] == 3 and "replicas" not in pdf["spec"]
    for pool, grace in ((default, 120), (pdf, 0)):
        assert environment(pool)["FANOUT_GRACE"] == str(grace)
        assert pod(pool)["spec"]["terminationGracePeriodSeconds"] == grace + 10


def test_a_pool_can_replace_its_processes_or_opt_out():
    workers = {"maxItemsPerProcess": 2_000_000, "maxMemoryPerProcess": "1.5Gi"}
    rendered = render({"workers": workers, "pools": {"tidy": {"maxItemsPerProcess": 0, "maxMemoryPerProcess": ""}}})
    default, tidy = (container(rendered[f"Deployment/demo-{name}"])["args"] for name in ("workers", "workers-tidy"))
    assert default == [*tidy, "--max-items-per-process=2000000", "--max-memory-per-process=1.5Gi"]


def test_parts_can_be_left_out():
    off = {"enabled": False}
    values = {"workers": off, "api": off, "sweeper": off, "migrations": off, "pools": {"a": {"replicas": 0}, "b": off}}
    rendered = render(values | EXTERNAL, "--skip-tests")
    assert rendered.keys() == {"Deployment/demo-workers-a", "PodDisruptionBudget/demo-workers-a"}
    pool = rendered["Deployment/demo-workers-a"]
    assert pool["spec"]["replicas"] == 0 and "initContainers" not in pod(pool)["spec"]
    assert environment(pool)["FANOUT_DATABASE_URL"] == ("mine", "url")
    assert environment(pool)["FANOUT_LISTEN_URL"] == ("mine", "direct")
    assert "PGPASSWORD" not in environment(pool)


def test_fanout_reads_the_values_as_they_were_meant(monkeypatch):
    for name, value in environment(render(EVERYTHING)["Deployment/demo-workers"]).items():
        if name.startswith("FANOUT_"):
            monkeypatch.setenv(name, value)
    settings = load_settings()
    assert settings.caps == {"extract": 1_000_000, "synthetic": None}
    assert {name: limit.model_dump(exclude_unset=True) for name, limit in settings.limits.items()} == {
        "llm": {"concurrency": 8, "rate": "600/minute"},
        "parser": {"concurrency": None},
    }
    assert (settings.grace, settings.log_level) == (120, "warning")


def test_numbers_and_text_reach_commands_unchanged():
    rendered = render(EVERYTHING)
    assert container(rendered["CronJob/demo-sweeper"])["args"] == ["sweep", "--stuck-after=1000000", "--keep-days=30"]
    postgres = container(rendered["StatefulSet/demo-postgres"])["args"]
    assert {"autovacuum_freeze_max_age=400000000", "jit=false", "max_wal_size=4GB"} <= set(postgres)
    params = container(rendered["Pod/demo-test-task"])["args"][3:]
    assert params == ["--param=count:=3", "--param=question:=\"Is $$(HOME) 'text'?\""]


def test_monitoring_carries_the_files_and_scrapes_each_pod_once():
    rendered = render(EVERYTHING)
    assert rendered["PrometheusRule/demo"]["spec"] == yaml.safe_load((CHART / "rules/alerts.yaml").read_text())
    for name in ("overview", "capacity"):
        held = rendered[f"ConfigMap/demo-dashboard-{name}"]
        assert held["metadata"]["labels"]["grafana_dashboard"] == "1"
        file = CHART / f"dashboards/{name}.json"
        assert json.loads(held["data"][f"fanout-{name}.json"]) == json.loads(file.read_text())
    assert rendered["PodMonitor/demo"]["spec"] == {
        "selector": {"matchLabels": {"app.kubernetes.io/name": "fanout", "app.kubernetes.io/instance": "demo"}},
        "podMetricsEndpoints": [{"port": "http", "path": "/metrics", "interval": "30s"}],
    }
    for name in ("Deployment/demo-workers", "Deployment/demo-api"):
        assert container(rendered[name])["ports"][0]["name"] == "http"
        assert "prometheus.io/scrape" not in pod(rendered[name])["metadata"]["annotations"]
        assert pod(render()[name])["metadata"]["annotations"]["prometheus.io/scrape"] == "true"


def test_network_policies_let_in_only_the_release_and_named_peers():
    release = {
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "fanout", "app.kubernetes.io/instance": "demo"}}
    }
    closed = render({"networkPolicy": {"enabled": True}})
    assert closed["NetworkPolicy/demo"]["spec"] == release | {"policyTypes": ["Ingress"]}
    for name, port in (("api", 8000), ("postgres", 5432)):
        assert closed[f"NetworkPolicy/demo-{name}"]["spec"]["ingress"] == [
            {"from": [release], "ports": [{"port": port}]}
        ]
    [rule] = render(EVERYTHING)["NetworkPolicy/demo-postgres"]["spec"]["ingress"]
    keda = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "keda"}}}
    assert rule["from"] == [release, *EVERYTHING["networkPolicy"]["postgresFrom"], keda]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"worker": {"threads": 2}}, "worker"),
        ({"workers": {"threads": 0}}, "threads"),
        ({"caps": {"extract": "lots"}}, "extract"),
        ({"limits": {"llm": {"rate": "fast"}}}, "rate"),
        ({"pools": {"Big_Pool": {}}}, "Big_Pool"),
        ({"pools": {"pdf": {"queues": ["it's"]}}}, "queues"),
        ({"env": [{"name": "PORT", "value": 80}]}, "value"),
        ({"uploads": {"url": "/on/one/pod"}}, "url"),
        ({"uploads": {"url": "s3://bucket", "existingClaim": "files"}}, "not both"),
        ({"fullnameOverride": "a" * 43}, "at most 42"),
        ({"api": {"ingress": {"enabled": True}}}, "api.ingress.host"),
        ({"api": {"httpRoute": {"enabled": True}}}, "api.httpRoute.parentRefs"),
        ({"sidecars": [{"name": "proxy"}]}, "image"),
        ({"workers": {"autoscaling": {"mode": "keda", "minReplicas": 11}}}, "minReplicas"),
        ({"workers": {"autoscaling": {"mode": "hpa"}}, "api": {"enabled": False}}, "api.enabled"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    refused = run("helm", "template", "demo", CHART, "--values=-", given=json.dumps(values))
    assert refused.returncode == 1 and named in refused.stderr


def test_the_plain_manifests_are_what_the_chart_renders():
    values = yaml.safe_load((ROOT / "k8s/values.yaml").read_text())
    plain = objects(output("kustomize", "build", ROOT / "k8s"))
    assert plain == render(values, "--skip-tests", release="fanout"), "run `make k8s`"
    assert not any(name.startswith("Secret/") for name in plain)


def test_the_alert_rules_pass_their_cases():
    output("promtool", "check", "rules", CHART / "rules/alerts.yaml")
    output("promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yaml")


def test_the_api_the_workers_and_the_sweeper_share_the_uploads():
    in_a_bucket = render({"uploads": {"url": "s3://bucket/uploads", "maxFiles": 100000, "maxSize": "5Gi"}})
    on_a_volume = render({"uploads": {"existingClaim": "files"}})
    for name in ("Deployment/demo-api", "Deployment/demo-workers", "CronJob/demo-sweeper"):
        given = environment(in_a_bucket[name])
        values = [given[f"FANOUT_UPLOAD{end}"] for end in ("S", "_MAX_FILES", "_MAX_SIZE")]
        assert values == ["s3://bucket/uploads", "100000", "5Gi"]
        workload = on_a_volume[name]
        mounts = {mount["mountPath"]: mount["name"] for mount in container(workload)["volumeMounts"]}
        volume = {"name": mounts[environment(workload)["FANOUT_UPLOADS"]]}
        assert volume | {"persistentVolumeClaim": {"claimName": "files"}} in pod(workload)["spec"]["volumes"]


def test_the_read_only_token_goes_to_the_api_alone_and_only_on_request():
    assert "FANOUT_READ_TOKEN" not in environment(render()["Deployment/demo-api"])
    found = render({"api": {"readTokenKey": "read"}})
    assert environment(found["Deployment/demo-api"])["FANOUT_READ_TOKEN"] == ("demo-api", "read")
    assert "FANOUT_READ_TOKEN" not in environment(found["Deployment/demo-workers"])
