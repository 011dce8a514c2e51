"""How well and how fast `extract_documents` reads: PDFs that have text, tables, and scans."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random
from tempfile import mkdtemp
from typing import Any

from benchmarks.harness.bench import PROCESSES, Bench
from benchmarks.harness.environments import ROOT, interpreter
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target, ratio
from benchmarks.harness.processes import Process
from benchmarks.harness.systems import Environment
from fanout_core import Fanout, Item

_PDFPLUMBER = Environment("pdfplumber", ("pdfplumber==0.11.10",))

Texts = dict[str, str]


def _make(bench: Bench, make: Callable[[Path, Random], Any], count: int, ending: str) -> tuple[Path, dict[str, Any]]:
    """Each call with another count makes other files, so that none is in the cache."""
    folder, random = Path(mkdtemp(dir=bench.folder)), Random(count)
    return folder, {name: make(folder / name, random) for name in (f"{number}{ending}" for number in range(count))}


@contextmanager
def _fanout(bench: Bench) -> Iterator[Callable[[Path], tuple[float, Texts]]]:
    with bench.postgres.database() as url, closing(Fanout(url)) as app:
        command, environment = [sys.executable, "-m", "fanout_core"], os.environ | {"FANOUT_DATABASE_URL": url}
        subprocess.run([*command, "migrate"], env=environment, check=True, capture_output=True)
        worker = Process([*command, "worker", f"--processes={PROCESSES}"], environment, bench.folder / "reading.log")

        def read(folder: Path) -> tuple[float, Texts]:
            began = time.perf_counter()
            task = app.submit("extract_documents", [Item(path.name, str(path)) for path in folder.iterdir()])
            status = task.wait(1800)
            seconds = time.perf_counter() - began
            # An earlier commit may not know the kind of file.
            if status.succeeded not in (0, status.total):
                raise BenchmarkError(f"a file was not read: {next(task.items('failed')).error}")
            return seconds, {item.key: (item.result or {}).get("text", "") for item in task.items()}

        try:
            worker.wait_until(lambda: "worker_ready" in worker.log.read_text(), "start")
            yield read
        finally:
            worker.kill()


def _peer(python: str, tool: str, folder: Path) -> tuple[float, Texts]:
    done = subprocess.run([python, ROOT / "benchmarks/reading/peers.py", tool, folder], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{tool} failed: {done.stderr.strip()[-500:]}")
    seconds, texts = json.loads(done.stdout)
    return seconds, texts


def _share(measure: str, subject: str, found: list[bool], target: Target | None = None) -> Figure:
    return Figure(measure, subject, "%", target, [100 * sum(found) / len(found)])


def _in_order(truth: dict[str, list[str]], texts: Texts) -> list[bool]:
    """For each word, whether it is in its place. One slip spoils the rest of its file."""
    found = []
    for name, words in truth.items():
        read = texts[name].replace("-\n", "-").split()
        found += [read[place : place + 1] == [word] for place, word in enumerate(words)]
    return found


def _rows(truth: dict[str, list[list[str]]], texts: Texts) -> list[bool]:
    """For each row, whether a line has every one of its cells, the empty ones too, in its column."""
    lines = {name: [line.split("\t")[1:] for line in text.split("\n")] for name, text in texts.items()}
    return [
        any(cells + [""] * (len(row) - len(cells)) == row for cells in lines[name])
        for name, rows in truth.items()
        for row in rows
        if any(row)
    ]


def _seen(truth: dict[str, list[str]], texts: Texts) -> list[bool]:
    return [
        time_seen < texts[name].count(piece)
        for name, pieces in truth.items()
        for piece, times in Counter(pieces).items()
        for time_seen in range(times)
    ]


def run(bench: Bench) -> list[Figure]:
    from benchmarks.reading import files  # Its libraries are of no use to the other suites.

    with _fanout(bench) as read:
        read(_make(bench, files.paper, 7, ".pdf")[0])
        folder, words = _make(bench, files.paper, bench.size(100, least=8), ".pdf")
        seconds, texts = read(folder)
        pages, speed = files.PAGES * len(words), "PDFs that have text"
        ours = Figure(speed, "fanout", "pages/s", samples=[pages / seconds])
        figures = [ours, _share("Their words in order", "fanout", _in_order(words, texts), Target("=", 100))]
        folder, _ = _make(bench, files.paper, 4, ".pdf")
        theirs = [4 * files.PAGES / _peer(interpreter(_PDFPLUMBER), "pdfplumber", folder)[0]]
        figures.insert(1, Figure(speed, "pdfplumber", "pages/s", samples=theirs))
        figures.insert(2, ratio(f"{speed}: lead", ours, figures[1], Target(">", 1)))

        folder, rows = _make(bench, files.table, bench.size(200), ".pdf")
        figures.append(_share("Table rows", "fanout", _rows(rows, read(folder)[1]), Target(">=", 97)))

        for measure, make, count in [
            ("Amounts on receipts", files.receipt, 8),
            ("Chinese characters", files.chinese_page, 2),
        ]:
            folder, truth = _make(bench, make, bench.size(count), ".jpg")
            alone = _share(measure, "RapidOCR", _seen(truth, _peer(sys.executable, "RapidOCR", folder)[1]))
            figures += [_share(measure, "fanout", _seen(truth, read(folder)[1]), Target(">=", alone.median)), alone]
    return figures
