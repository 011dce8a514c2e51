"""The bundled extract_documents, with economy."""

import httpx2
import pytest

from fanout_core.testing.throwaway import redirected
from fanout_workers import app, extract_documents, jobs
from fanout_workers.settings import provider_options
from tests.support import llm
from tests.support.vendor import KEY


@pytest.fixture
def extract(url, shop, tmp_path, monkeypatch):
    settings = {"URL": f"{shop.url}/v1", "API_KEY": KEY, "MODEL": "mock", "MAX_CHARACTERS": "2000"}
    for name, value in (settings | {"INPUT_PRICE": "2", "OUTPUT_PRICE": "10"}).items():
        monkeypatch.setenv(f"FANOUT_LLM_{name}", value)
    # The app has read these at its import.
    for name, value in provider_options().items():
        monkeypatch.setitem(vars(jobs.llm), name, value)
    monkeypatch.setitem(vars(extract_documents.definition.policy), "backoff", 0.01)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"Title: {name}")
    (tmp_path / "long.txt").write_text("Title: long\n" + "".join(f"This is line {n}.\n" for n in range(150)))
    with redirected(app, url):
        yield lambda **options: extract_documents.run(
            params={"folder": str(tmp_path), "fields": "title"}, progress=False, **options
        )


@pytest.mark.slow
@pytest.mark.parametrize("refuses", [None, "temperature"])
def test_short_and_long_documents_share_a_batch_at_half_price(shop, extract, refuses):
    def answer(asked):
        reply = llm.refusal(400, f"{refuses} is not supported") if refuses in asked.body else llm.extract(asked.body)
        return httpx2.Response(reply.status, json=reply.body)

    shop.vendor.instead = answer
    task = extract(economy=True)
    assert [(item.error, item.result and item.result["fields"]) for item in task.items()] == [
        (None, {"title": title}) for title in ("a", "b", "long")
    ]
    assert (shop.sizes, shop.plain, shop.leftovers) == ([4, 4] if refuses else [4], [], [])
    assert float(task.status().spent["usd"]) == 4 * (4000 * 2 + 200 * 10) / 10**6 / 2
    assert (extract(economy=True).status().spent, len(shop.sizes)) == ({}, 2 if refuses else 1)
