"""A provider's calls in a real worker's metrics, traces and logs."""

from contextlib import closing

import pytest

from tests.monitoring.test_traces import collected  # noqa: F401
from tests.monitoring.test_worker_metrics import port, wait_for  # noqa: F401
from tests.support.postgres import tables_with
from tests.support.vendor import KEY, MODEL, PRICE, Vendor, refusal

QUERY_KEY = "query-0123456789abcdef"


@pytest.mark.slow
def test_calls_are_counted_and_traced_and_no_key_is_in_the_database_the_logs_or_the_traces(fleet, url, collected, port):  # noqa: F811
    statuses = {"Q:refused": 400, "Q:broken": 500, "Q:revoked": 401}
    with closing(Vendor()) as vendor:
        vendor.instead = lambda asked: (
            refusal(statuses[asked.prompt], f"you sent {asked.headers['authorization']} to {asked.path}")
            if asked.prompt in statuses
            else None
        )
        settings = {"VENDOR": vendor.url, "OPENAI_API_KEY": KEY, "QUERY_KEY": QUERY_KEY, "SET_UP_IN_CODE": 1}
        worker = fleet.worker("--port", port, FANOUT_APP="tests.monitoring.calling_app:app", **settings)
        awaited = fleet.client.submit("awaits", ["good"]).wait(60)
        asked = fleet.client.submit("asks", ["flaky", "refused", "broken"]).wait(90)
        revoked = fleet.client.submit("asks", ["revoked"]).wait(60, stop_on_pause=True)
        assert (awaited.succeeded, asked.succeeded, asked.failed, revoked.state) == (1, 1, 2, "paused")
        labels = f"model={MODEL},provider=llm"
        wait_for(
            port,
            {
                f"fanout_provider_calls_total{{{labels}}}": 2,
                f"fanout_provider_tokens_total{{kind=input,{labels}}}": 2000,
                f"fanout_provider_tokens_total{{kind=output,{labels}}}": 400,
                f"fanout_provider_usd_total{{{labels}}}": float(2 * PRICE),
                f"fanout_provider_call_seconds_count{{{labels}}}": 2,
            },
        )
        assert worker.terminate() == 0

    spans = [span.attributes for span in collected if span.name == "step llm"]
    paid = [span for span in spans if "fanout.usd" in span]
    about = {"source": "call", "provider": "llm", "model": MODEL, "input_tokens": 1000, "output_tokens": 200}
    assert [{name: span[f"fanout.{name}"] for name in about} for span in paid] == [about] * 2
    assert [span["fanout.usd"] for span in paid] == [float(PRICE)] * 2
    assert spans.count({"fanout.source": "replay"}) == 1

    logs, traces = worker.stdout + worker.stderr, repr(collected)
    assert all(KEY in each.headers["authorization"] and QUERY_KEY in each.path for each in vendor.asked)
    assert "you sent" in logs and "you sent" in traces and tables_with(url, "you sent")
    for key in (KEY, QUERY_KEY):
        assert (tables_with(url, key), key in logs, key in traces) == (set(), False, False)


@pytest.mark.slow
def test_a_run_that_raises_after_getting_further_with_its_calls_is_an_error_in_the_trace(fleet, collected):  # noqa: F811
    with closing(Vendor()) as vendor:
        settings = {"VENDOR": vendor.url, "OPENAI_API_KEY": KEY, "QUERY_KEY": QUERY_KEY, "SET_UP_IN_CODE": 1}
        worker = fleet.worker(FANOUT_APP="tests.monitoring.calling_app:app", **settings)
        assert fleet.client.submit("asks", ["cut off"]).wait(60).failed == 1
        assert worker.terminate() == 0

    errors = {span.attributes["fanout.outcome"]: span.error for span in collected if span.name == "run asks"}
    assert errors == dict.fromkeys(["retry", "progressed", "failed"], "ConnectionError")
