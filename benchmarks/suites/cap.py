"""400 items of 50 ms under a cap of 10 across both processes, judged by the handlers' own timestamps."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import busy_share, peak_concurrency
from benchmarks.harness.figures import Figure, Target

CAP = 10
ITEMS = 400
SECONDS = 0.05


def run(bench: Bench) -> list[Figure]:
    peaks = {name: Figure(f"Most at once under a cap of {CAP}", name, "items") for name in bench.systems}
    shares = {name: Figure("Busy share of the cap", name, "%") for name in bench.systems}
    if "fanout" in bench.systems:
        peaks["fanout"].target = Target("=", CAP, every=True)
        shares["fanout"].target = Target(">=", 90)
    for name in bench.turns(bench.systems):
        with bench.warm(name, cap=CAP) as deployment:
            results = deployment.run(bench.size(ITEMS, least=2 * CAP), seconds=SECONDS).results
        peaks[name].samples.append(peak_concurrency(results))
        shares[name].samples.append(100 * busy_share(results, CAP))
    return [*peaks.values(), *shares.values()]
