"""The example program, with its embedding model replaced."""

import runpy
from contextlib import closing

import numpy
import pytest

from fanout_core import PermanentError
from tests.support.fleet import ROOT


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
