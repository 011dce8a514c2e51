"""A real Prometheus that evaluates the chart's alerts, and answers the dashboards' queries."""

import json
import re
import socket
from contextlib import contextmanager, suppress

import httpx

from tests.cluster.namespace import CHART, background, until

PANELS = [panel for file in CHART.glob("dashboards/*.json") for panel in json.loads(file.read_text())["panels"]]
QUERIES = [(panel["title"], target["expr"]) for panel in PANELS for target in panel.get("targets", [])]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Prometheus:
    def __init__(self, client, namespace):
        self._client = client
        self._variables = {"$namespace": namespace, "$queue": ".*", "$__rate_interval": "1m", "$__range": "1h"}

    def numbers(self, expression):
        expression = re.sub(r"\$\w+", lambda found: self._variables[found[0]], expression)
        found = self._client.get("/query", params={"query": expression}).raise_for_status().json()["data"]["result"]
        return [float(series["value"][1]) for series in found if series["value"][1] != "NaN"]

    def rules(self):
        [group] = self._client.get("/rules").json()["data"]["groups"]
        return group["rules"]

    def ready(self):
        with suppress(httpx.HTTPError):
            return self.numbers("vector(1)")


@contextmanager
def scraping(scrape_config, namespace, folder):
    address = f"127.0.0.1:{free_port()}"
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [str(CHART / "rules/alerts.yaml")],
        "scrape_configs": [scrape_config],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with (
        background(["prometheus", f"--web.listen-address={address}", "--log.level=warn"], cwd=folder),
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client,
    ):
        prometheus = Prometheus(client, namespace)
        until(prometheus.ready)
        yield prometheus
