"""One measurement of the suite `frames`. It reads the database's URL from standard input."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.processes import peak_megabytes
from fanout_core import Fanout
from fanout_core.files import write_results


def prepare(app: Fanout, what: str, total: int, folder: Path) -> Callable[[], int | None]:
    """The work to time. It returns how many rows it dealt with. Those that read take the task of `Api.fill`."""
    if what in ("frame", "dicts"):
        import pandas

        rows = [{"id": n, "title": f"Paper {n}", "score": n / 7, "open": n % 2 == 0} for n in range(total)]
        items = pandas.DataFrame(rows) if what == "frame" else rows
        job = app.job("rows")(lambda item, ctx: None)
        return lambda: job.submit(items).status().total
    task, path = app.task("1"), folder / ("known.csv" if what == "compare" else "results.jsonl")
    if what == "to_pandas":
        import pandas

        return lambda: len(task.to_pandas())
    if what == "jsonl":
        return lambda: write_results(task.items, path) or task.status().total
    with path.open("w") as known:  # In the other order, and with every second answer wrong.
        known.write("key,pages\n")
        known.writelines(f"doc-{n}.pdf,{n % 40 + n % 2}\n" for n in reversed(range(total)))
    return lambda: (found := task.compare(path)).columns["pages"].same + len(found.differences)


def main(what: str, total: str, folder: str) -> None:
    work = prepare(Fanout(sys.stdin.read()), what, int(total), Path(folder))
    started = time.perf_counter()
    if (rows := work()) != int(total):
        raise BenchmarkError(f"{what} dealt with {rows} rows, not {total}")
    json.dump({"seconds": time.perf_counter() - started, "megabytes": peak_megabytes(psutil.Process())}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
