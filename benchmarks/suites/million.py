"""One task of 1,000,000 instant items against one of 100,000: rate, memory, and the wait for the first child."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.deployment import Deployment, Run
from benchmarks.harness.figures import Figure, Target, ratio
from benchmarks.harness.processes import peak_megabytes

SIZES = (1_000_000, 100_000)


def _measure(deployment: Deployment, items: int) -> tuple[Run, dict[str, float]]:
    """Run a task. Peaks are read before the check, for which the submitter loads every result."""
    peaks: dict[str, float] = {}

    def watch() -> None:
        supervisor, *children = deployment.worker_processes()
        roles = {"submitter": deployment.client.family()[0], "supervisor": supervisor}
        roles |= {f"its child {number}": child for number, child in enumerate(children, start=1)}
        for role, process in roles.items():
            peaks[role] = max(peaks.get(role, 0), peak_megabytes(process))

    return deployment.run(items, watch=watch), peaks


def run(bench: Bench) -> list[Figure]:
    sizes = {f"N = {bench.size(size):,}": bench.size(size) for size in SIZES}
    large, small = sizes
    rates = {name: Figure("Rate", name, "items/s") for name in sizes}
    first = Figure("From submit until item 0 starts", large, "s", Target("<=", 15))
    memory: dict[str, Figure] = {}
    for name in bench.turns([small, large]):
        with bench.warm("fanout") as deployment:
            timed, peaks = _measure(deployment, sizes[name])
        rates[name].samples.append(timed.rate)
        if name == large:
            first.samples.append(next(r["start"] for r in timed.results if r["n"] == 0) - timed.started)
            for role, peak in peaks.items():
                blank = Figure(f"Peak resident memory, {large}", role, "MB", Target("<", 150, every=True))
                memory.setdefault(role, blank).samples.append(peak)
    kept = ratio("Rate kept", rates[large], rates[small], Target(">=", 0.8))
    return [*rates.values(), kept, first, *memory.values()]
