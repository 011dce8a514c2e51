"""The dashboards, the alerts and their manual agree with what is exported. The cluster test runs the queries."""

import json
import re
import subprocess
from itertools import combinations, product

import pytest
import yaml

from fanout_core.runtime.broker import measuring
from fanout_core.telemetry.tally import DEATHS, Tally, count_call
from tests.support.fleet import ROOT
from tests.support.metrics import collect
from tests.support.programs import require_program

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "helm/fanout/dashboards").glob("*.json")}
ALERTS = yaml.safe_load((ROOT / "helm/fanout/rules/alerts.yaml").read_text())["groups"][0]["rules"]
MANUAL = (ROOT / "docs/monitoring.md").read_text()
SCRAPE_LABELS = {"namespace", "instance"}
NAME = r"\bfanout_[a-z_]+"


def queries(dashboard):
    return [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]


@pytest.fixture
def exported(app, worker, collector):
    """The label names of each metric that the server and a worker export after one paid call and one batch."""
    app.backend.db.write("""SELECT fanout.add_job_spending('{"paid": {"usd": 1}}', NULL)""")
    app.backend.db.write(
        """INSERT INTO fanout.provider_order (root_id, kind, calls, bytes, amounts)
           VALUES (1, '{"provider": "llm"}', 1, 1, '{}')"""
    )
    tally = Tally()
    tally.count(DEATHS, ("crashed",), 0)
    count_call(tally, "llm", "model", (10, 2), 1, 0.5)
    measuring.start_at_zero(tally, app.broker, app.broker.worker_info(["work"], 1, 8))
    return {
        series.partition("{")[0]: set(re.findall(r"(\w+)=", series)) for series in collect(collector) | collect(tally)
    }


def test_queries_name_only_metrics_and_labels_that_exist(exported):
    expressions = [*queries(DASHBOARDS["overview"]), *queries(DASHBOARDS["capacity"]), *(a["expr"] for a in ALERTS)]
    for expression in expressions:
        names = set(re.findall(NAME, expression))
        assert names and names <= exported.keys(), expression
        for name, selector in re.findall(rf"({NAME})\{{(.*?)\}}", expression):
            assert set(re.findall(r"(\w+)=", selector)) <= exported[name] | SCRAPE_LABELS, expression
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression))))
        assert grouped <= SCRAPE_LABELS.union(*(exported[name] for name in names)), expression


def test_the_manual_lists_exactly_the_exported_metrics(exported):
    families = {re.sub(r"_(bucket|count|sum)$", "", name) for name in exported}
    rows = "\n".join(line for line in MANUAL.splitlines() if line.startswith("| "))
    assert set(re.findall(rf"`({NAME})`", rows)) == families


def test_every_alert_has_a_runbook_entry_and_cases_for_firing_and_not():
    tests = yaml.safe_load((ROOT / "tests/deploy/alerts_test.yaml").read_text())["tests"]
    cases = {(case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]}
    assert cases == set(product([alert["alert"] for alert in ALERTS], [True, False]))
    for alert in ALERTS:
        assert f"\n### {alert['alert']}\n" in MANUAL
        assert alert["annotations"]["runbook"] == f"docs/monitoring.md#{alert['alert'].lower()}"


@pytest.mark.parametrize("name", ["overview", "capacity"])
def test_a_dashboard_follows_its_variables_and_no_panels_overlap(name):
    dashboard = DASHBOARDS[name]
    assert [variable["name"] for variable in dashboard["templating"]["list"]] == ["datasource", "namespace", "queue"]
    for expression in queries(dashboard):
        assert not re.search(NAME + r'\b(?!\{namespace=~"\$namespace")', expression), expression
    for panel in dashboard["panels"]:
        if panel["type"] != "row":
            assert panel["datasource"]["uid"] == "${datasource}"
            assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
    for first, second in combinations(dashboard["panels"], 2):
        a, b = first["gridPos"], second["gridPos"]
        assert first["id"] != second["id"]
        assert a["x"] + a["w"] <= b["x"] or a["y"] + a["h"] <= b["y"]


@pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)
def test_a_dashboard_has_the_fields_that_grafanas_schema_requires(dashboard):
    assert dashboard["annotations"] == {"list": []}
    assert [variable["current"].keys() for variable in dashboard["templating"]["list"]] == [{"text", "value"}] * 3
    [link] = dashboard["links"]
    assert link.keys() >= {"title", "type", "icon", "tooltip", "tags", "asDropdown", "targetBlank", "keepTime"}


def test_the_providers_panels_count_a_series_first_sample_and_no_gap_in_an_old_one(tmp_path):
    [panel] = [panel for panel in DASHBOARDS["overview"]["panels"] if panel["title"] == "Calls per minute"]
    values = {"new": "_x17 10 10 10 10", "missed": "500+60x14 stale 1460+60x4"}
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f'fanout_provider_calls_total{{namespace="a",provider="llm",model="{model}"}}', "values": given}
            for model, given in values.items()
        ],
        "promql_expr_test": [
            {
                "expr": panel["targets"][0]["expr"].replace("$namespace", "a"),
                "eval_time": "20m",
                "exp_samples": [
                    {"labels": f'{{provider="llm",model="{model}"}}', "value": value}
                    for model, value in {"new": 2, "missed": 60}.items()
                ],
            }
        ],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    promtool = require_program("promtool", "run .ci/install-chart-tools")
    done = subprocess.run([promtool, "test", "rules", tmp_path / "case.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
