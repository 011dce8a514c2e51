"""One task of 5,000 instant items, on every system with no cap, and on Fanout at its default cap too."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, Target, lead_over_best_peer, ratio

ITEMS = 5_000
CAP = 10
CAPPED = f"fanout, cap {CAP}"


def run(bench: Bench) -> list[Figure]:
    items = bench.size(ITEMS)
    measure = f"One task of {items:,} items"
    names = list(bench.systems)
    if "fanout" in names:
        names.insert(1, CAPPED)
    rates = {name: Figure(measure, name, "items/s") for name in names}
    for name in bench.turns(names):
        with bench.warm("fanout", cap=CAP) if name == CAPPED else bench.warm(name) as deployment:
            rates[name].samples.append(deployment.run(items).rate)

    figures = [*rates.values(), *lead_over_best_peer(rates, Target(">=", 12, every=True))]
    if {"fanout", "pgqueuer-sets"} <= rates.keys():
        figures.append(
            ratio(f"{measure}: lead over an expert", rates["fanout"], rates["pgqueuer-sets"], Target(">", 1))
        )
    return figures
