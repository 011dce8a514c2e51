"""Traces, as a real OTLP exporter delivers them from real workers."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.support.otlp import receiver

# The wrapper that sets OpenTelemetry up in a program and in the processes that it starts.
INSTRUMENT = [Path(sys.executable).with_name("opentelemetry-instrument")]

SUBMITTER = """
import asyncio, json
from opentelemetry import baggage, context
from tests.monitoring.traced_app import app, provider, trace

context.attach(baggage.set_baggage("customer", "acme"))
with trace.get_tracer("shop").start_as_current_span("request"):
    tasks = {
        "plain": app.submit("plain", ["flaky"]),
        "on_a_thread": app.submit("on_a_thread", [1]),
        "on_the_loop": asyncio.run(app.aio.submit("on_the_loop", [1, 2, 3])).sync,
        "parent": app.submit("parent", [["on_the_loop", 1]]),
        "large": app.submit("instant", range(130)),
        "tree": app.submit("parent", [["instant", 40]] * 4),
        "batched": app.submit("batched", range(10)),
        "kept": app.submit("kept", range(100)),
        "kept_apart": app.submit("kept", range(101)),
    }
    tasks["rerun"] = tasks["on_a_thread"].rerun()
print(json.dumps({name: task.id for name, task in tasks.items()}))
provider.shutdown()
"""

UNTRACED = """
import sys
from fanout_core.supervisor.inline import inline_worker
from tests.monitoring.traced_app import app

def work():
    with inline_worker(app):
        assert app.submit("parent", [["plain", 2]]).wait(30).succeeded == 1
        assert app.broker.session.tracer is None

work()
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
import opentelemetry.trace  # As FastAPI does.
work()
"""


@pytest.fixture
def collected(fleet):
    with receiver() as server:
        left_out = ("OTEL_", "HTTP_PROXY", "ALL_PROXY")
        fleet.environment = {
            key: text for key, text in fleet.environment.items() if not key.upper().startswith(left_out)
        }
        fleet.environment |= {
            "FANOUT_APP": "tests.monitoring.traced_app:app",
            "OTEL_EXPORTER_OTLP_ENDPOINT": server.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
            # Longer than any test, so that spans arrive only if they are flushed.
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
        }
        yield server.spans


def python(fleet, program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program], env=fleet.environment | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def paths(spans, top):
    """How many spans below `top` have each path of names."""
    found = Counter()
    for span in [span for span in spans if span.parent == top.id]:
        assert span.trace == top.trace
        found.update([span.name])
        found.update({f"{span.name} / {path}": count for path, count in paths(spans, span).items()})
    return found


def call(run, times=1):
    return {f"{run}{below}": times for below in ("", " / step ask", " / step ask / wait api", " / step ask / GET")}


def test_a_submitters_trace_leads_to_runs_steps_waits_calls_and_subtasks(fleet, collected):
    worker = fleet.worker(SET_UP_IN_CODE=1)
    ids = json.loads(python(fleet, SUBMITTER, SET_UP_IN_CODE="1"))
    tasks = {name: fleet.client.task(task_id) for name, task_id in ids.items()}
    untraced = fleet.client.submit("instant", [1])
    succeeded = [task.wait(60).succeeded for task in [*tasks.values(), untraced]]
    assert succeeded == [1, 1, 3, 1, 130, 4, 10, 100, 101, 1, 1]
    assert worker.terminate() == 0

    def of(task_id, verb):
        return [s for s in collected if s.attributes.get("fanout.task_id") == task_id and s.name.startswith(verb)]

    [request] = [span for span in collected if span.name == "request"]
    submitted = {name: of(task_id, "submit")[0] for name, task_id in ids.items()}
    assert {span.parent for span in submitted.values()} == {request.id}
    below = {name: paths(collected, span) for name, span in submitted.items()}

    assert below["on_a_thread"] == call("run on_a_thread")
    assert below["rerun"] == call("run on_a_thread") | {"start on_a_thread": 1}
    assert below["on_the_loop"] == call("run on_the_loop", 3)
    assert below["parent"] == {"run parent": 2, "on_finish parent": 1, "run parent / submit on_the_loop": 1} | call(
        "run parent / submit on_the_loop / run on_the_loop"
    )
    assert [(s.attributes["fanout.outcome"], s.error) for s in of(ids["parent"], "run")] == [
        ("parked", ""),
        ("succeeded", ""),
    ]

    # The second run replays the step, so it neither waits nor calls.
    assert below["plain"] == call("run plain") | {"run plain": 2, "run plain / step ask": 2}
    first, second = of(ids["plain"], "run")
    assert (first.attributes["fanout.outcome"], first.error) == ("retry", "RuntimeError: not yet")
    assert "traced_app.py" in first.events[0]["exception.stacktrace"]
    assert (second.attributes["fanout.attempt"], second.attributes["fanout.item"], second.error) == (2, "0", "")
    steps = [span for span in collected if span.parent in (first.id, second.id)]
    assert [span.attributes["fanout.source"] for span in steps] == ["call", "replay"]
    assert [s.attributes for s in collected if s.parent == steps[0].id and s.name == "wait api"] == [
        {"fanout.cost.api": 3}
    ]
    assert {record.result for name in ("plain", "on_the_loop") for record in tasks[name].items()} == {"customer=acme"}

    assert below["large"]["run instant"] == 100
    apart = [span for span in of(ids["large"], "run") if span.trace != request.trace]
    assert [(span.parent, span.links) for span in apart] == [("", [submitted["large"].id])] * 30
    assert len({span.trace for span in apart}) == 30
    assert below["tree"]["run parent / submit instant / run instant"] == 100
    assert [(span.parent, span.links) for span in of(untraced.id, "run")] == [("", [])]

    sizes = [span.attributes.get("fanout.batch_size", 1) for span in of(ids["batched"], "run")]
    assert (sum(sizes), max(sizes)) == (10, 4)
    assert (below["batched"]["run batched"], below["batched"]["run batched / GET"]) == (len(sizes), 10)

    # `on_item` joins the trace only if all of the items do.
    assert below["kept"]["on_item kept / GET"] == 1
    assert {(s.parent, *s.links) for s in of(ids["kept_apart"], "on_item")} == {("", submitted["kept_apart"].id)}


@pytest.mark.slow
def test_under_opentelemetry_instrument_an_http_request_leads_to_its_run(fleet, collected):
    worker = fleet.worker(under=INSTRUMENT, ready=False)
    server = fleet.start("serve", "--port", 0, under=INSTRUMENT)
    [serving] = server.wait_for_log("server_ready")
    worker.wait_for_log("worker_ready")
    trace = os.urandom(16).hex()
    reply = httpx.post(
        f"{serving['url']}/tasks",
        json={"job": "plain", "items": [{"data": 1}]},
        headers={"traceparent": f"00-{trace}-{'1' * 16}-01"},
        trust_env=False,
    )
    assert fleet.client.task(reply.json()["id"]).wait(60).succeeded == 1
    assert (worker.terminate(), server.terminate()) == (0, 0)

    [submission] = [span for span in collected if span.name == "submit plain"]
    assert paths(collected, submission) == call("run plain")
    # Fanout's own statements make no spans, though psycopg2 is instrumented.
    assert [span.name for span in collected if span.trace != trace] == []


def test_without_a_tracer_provider_nothing_is_imported_or_stored(fleet, collected):
    python(fleet, UNTRACED)
    assert fleet.query("SELECT count(*), count(trace) FROM fanout.task") == [(4, 0)]


def test_no_span_shows_a_key(fleet, collected):
    worker = fleet.worker(SET_UP_IN_CODE=1)
    assert fleet.client.submit("leaky", ["Zq7xW2pL9vK4"]).wait(60).failed == 1
    assert worker.terminate() == 0

    shown = {span.name: repr(span) for span in collected}
    assert "key=***" in shown["GET"] and "key=***" in shown["run leaky"]
    assert "Zq7xW2pL9vK4" not in repr(collected)
