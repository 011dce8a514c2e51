"""Reading what /metrics says."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families


def parse(text):
    """Each sample's value, under its name and labels as Prometheus writes them, without the quotes."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {_written(sample): sample.value for sample in samples}
    assert len(values) == len(samples), "a series occurs twice"
    return values


def collect(collector):
    registry = CollectorRegistry()
    registry.register(collector)
    return parse(generate_latest(registry).decode())


def scrape(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        return parse(reply.read().decode())


def _written(sample):
    labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
    return f"{sample.name}{{{labels}}}" if labels else sample.name
