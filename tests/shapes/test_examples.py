"""The two example programs. The embedding's model is replaced, and the provider is a local mock."""

import runpy
import signal
from contextlib import closing
from decimal import Decimal

import numpy
import pytest

from fanout_core import PermanentError
from tests.shapes.batch_api import BatchAPI
from tests.support.fleet import ROOT
from tests.support.waiting import wait_until


def write(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.txt").write_bytes(text)
    return {"folder": str(folder)}


def test_documents_are_split_embedded_in_batches_and_gathered(url, tmp_path, monkeypatch):
    monkeypatch.setenv("FANOUT_DATABASE_URL", url)
    example, calls = runpy.run_path(str(ROOT / "examples" / "embed_documents.py")), []

    def count_words(texts):
        calls.append(len(texts))
        if any("refused" in text for text in texts):
            raise PermanentError("no")
        return numpy.array([[text.split().count(word) for word in "ab"] for text in texts])

    example["encode"].__globals__["encode"] = count_words
    texts = {"long": b"a " * 3600 + b"b " * 4800, "odd": b"a " * 120 + b"refused", "void": b"", "wrong": b"\xff"}
    with closing(example["app"]):
        long, odd, void, wrong = example["documents"].run(params=write(tmp_path, **texts)).items()
    assert long.result == {"parts": 70, "vector": pytest.approx([0.6, 0.8])}
    assert (odd.error, void.error) == ("part 1 has no vector: no", "the document is empty")
    assert ("UnicodeDecodeError" in wrong.error, wrong.attempts) == (True, 1)
    assert sorted(calls) == [1, 1, 2, 6, 32, 32]


@pytest.mark.slow
def test_a_worker_that_is_killed_while_a_providers_batch_runs_causes_no_second_upload(fleet, tmp_path):
    params = write(tmp_path, good=b"one\n\ntwo\nrefuse\n", late=b"three\nlate", void=b"\n") | {"first_wait": 0.05}
    with BatchAPI() as provider:
        fleet.environment |= provider.environment | {"FANOUT_APP": "examples.provider_batch:app", "FANOUT_LEASE": "2"}
        worker = fleet.worker()
        task = fleet.client.submit("questions", params=params)
        wait_until(lambda: len(provider.polled) == 3, message=fleet.output)
        wait_until(lambda: getattr(task.waiting(), "reason", None) == "sleeping")
        worker.signal_all(signal.SIGKILL)
        worker.wait()
        provider.ready.set()
        fleet.worker(ready=False)
        status = task.wait(60)
    good, late, void = task.items()
    assert good.result == {"answers": {"1": "ONE", "3": "TWO"}, "errors": {"4": "not this one"}}
    assert late.result == {"answers": {"1": "THREE"}, "errors": {"2": "too late"}}
    assert "the file is not valid" in void.error
    assert (len(provider.uploads), len(provider.batches), status.spent) == (3, 3, {"usd": 3 * Decimal("0.00036")})
