"""Opening and paging a task of 1,000,000 items over HTTP, when half of them have an outcome."""

import time
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.serving import Api, api_on

ITEMS = 1_000_000
PAGE = 100
SAMPLES = 5


def _timed(api: Api, figure: Figure, path: str, **params: object) -> Any:
    started = time.perf_counter()
    answer = api.get(path, **params)
    figure.samples.append((time.perf_counter() - started) * 1000)
    return answer


def _fill_page(api: Api, figure: Figure, params: dict[str, Any]) -> int:
    """Follow the cursor, as the web page does, until a page of items is found or none is left. Return how many."""
    found = 0
    while True:
        page = _timed(api, figure, "/tasks/1/items", **params, limit=PAGE - found)
        found += len(page["items"])
        if found == PAGE or page["next_cursor"] is None:
            return found
        params = params | {"cursor": page["next_cursor"]}


def run(bench: Bench) -> list[Figure]:
    total = bench.size(ITEMS, least=40_000)
    # Each filter, with the number of items that it must find.
    filters: dict[str, tuple[dict[str, Any], int]] = {
        "first page": ({}, PAGE),
        "last page": ({"cursor": total - PAGE - 1}, PAGE),
        **{state: ({"state": state}, PAGE) for state in ("pending", "succeeded", "failed")},
        **{state: ({"state": state}, 0) for state in ("processing", "cancelled")},
        "succeeded, past the last": ({"state": "succeeded", "cursor": total // 2}, 0),
        "one error": ({"error": "cannot open /papers/{key}"}, PAGE),
        "search, common text": ({"q": "PAGES"}, PAGE),
    }
    opening = {"task list": "/tasks", "task": "/tasks/1", "queues": "/queues"}
    opening |= {"failures": "/tasks/1/failures", "history": "/tasks/1/history"}
    figures = {
        name: Figure(f"One request, N = {total:,}", name, "ms", Target("<", 200))
        for name in (*opening, *filters, "search, last item")
    }
    whole = Figure(f"All the requests of a search, N = {total:,}", "search, last item", "s")
    for _ in bench.turns(["fanout"]):
        with api_on(bench) as api:
            api.fill(total, total // 2)
            api.serve()
            for _ in range(SAMPLES):
                answers = {name: _timed(api, figures[name], path) for name, path in opening.items()}
                if (answers["task"]["total"], len(answers["failures"]["groups"])) != (total, 3):
                    raise BenchmarkError(f"the task was shown as {answers['task']}, with {answers['failures']}")
                for name, (params, expected) in filters.items():
                    if (found := _fill_page(api, figures[name], params)) != expected:
                        raise BenchmarkError(f"the filter {name!r} found {found} items, not {expected}")
            started = time.perf_counter()
            if _fill_page(api, figures["search, last item"], {"q": f"doc-{total - 1}.pdf"}) != 1:
                raise BenchmarkError("a search did not find the last item, and it alone")
            whole.samples.append(time.perf_counter() - started)
    return [*figures.values(), whole]
