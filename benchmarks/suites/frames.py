"""A million rows into a task, out of it, and beside known answers. The program is benchmarks/drivers/frames.py."""

import json
import subprocess
import sys

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, Target, ratio
from benchmarks.harness.serving import api_on

ITEMS = 1_000_000


def _measure(url: str, what: str, total: int, bench: Bench) -> dict[str, float]:
    """Each in a process of its own, since a peak never falls."""
    command = [sys.executable, "-m", "benchmarks.drivers.frames", what, str(total), str(bench.folder)]
    return json.loads(subprocess.run(command, input=url, stdout=subprocess.PIPE, text=True, check=True).stdout)


def run(bench: Bench) -> list[Figure]:
    total = bench.size(ITEMS, 100)
    submits = {name: Figure(f"Submit, N = {total:,}", name, "s") for name in ("frame", "dicts")}
    reads = {name: Figure(f"Read, N = {total:,}", name, "s") for name in ("to_pandas", "jsonl", "compare")}
    memory = Figure(f"Peak memory, N = {total:,}", "compare", "MB", Target("<", 200, every=True))
    for name in bench.turns(list(submits)):
        with api_on(bench) as api:
            submits[name].samples.append(_measure(api.url, name, total, bench)["seconds"])
    with api_on(bench) as api:
        api.fill(total, total)
        for name in bench.turns(list(reads)):
            measured = _measure(api.url, name, total, bench)
            reads[name].samples.append(measured["seconds"])
            memory.samples += [measured["megabytes"]] * (name == "compare")
    return [
        *submits.values(),
        ratio("Submitting a frame", submits["frame"], submits["dicts"], Target("<=", 1)),
        *reads.values(),
        ratio("Reading a frame", reads["to_pandas"], reads["jsonl"], Target("<=", 1)),
        memory,
    ]
