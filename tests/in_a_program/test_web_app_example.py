"""examples/web_app.py, against a local mock provider."""

import json
import runpy

from fastapi.testclient import TestClient

from fanout_core.supervisor.inline import inline_worker
from tests.support.fleet import ROOT
from tests.support.llm import MockLLM, completion, refusal


def test_it_submits_in_its_transaction_streams_progress_and_keeps_the_results(url, monkeypatch):
    with MockLLM() as llm:
        settings = {"FANOUT_DATABASE_URL": url, "OPENAI_BASE_URL": llm.url, "OPENAI_API_KEY": llm.key, "MODEL": "mock"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        llm.script.extend([completion("Short."), completion("Short."), refusal(400, "too long")])
        example = runpy.run_path(str(ROOT / "examples/web_app.py"))
        report = {"name": "spring", "documents": {"a": "One.", "b": "Two.", "c": "Three."}}

        with TestClient(example["api"]) as client:
            assert [client.post("/reports", json=report).status_code for _ in range(2)] == [201, 409]
            assert len(list(example["app"].tasks())) == 1
            assert client.post("/reports", json={"name": "big", "documents": {"a": "x" * 2**22}}).status_code == 422
            assert client.get("/reports/big/progress").status_code == 404
            with inline_worker(example["app"]):
                lines = client.get("/reports/spring/progress").text.splitlines()
            saved = client.get("/reports/spring").json()

    kinds = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    last = json.loads([line for line in lines if line.startswith("data: ")][-1].removeprefix("data: "))
    assert (kinds[0], kinds[-1], last["succeeded"], last["failed"]) == ("progress", "done", 2, 1)
    assert list(saved) == ["a", "b", "c"] and len(llm.requests) == 3
    assert sorted(row["text"] or ("too long" in row["error"] and "refused") for row in saved.values()) == [
        "Short.",
        "Short.",
        "refused",
    ]
