"""`make chaos`. Exits with 1 if a check failed."""

import argparse
import gc
import os
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from fanout_core.model.settings import Settings
from fanout_core.telemetry import logs
from tests.chaos import checking
from tests.chaos.report import report
from tests.chaos.run import Options, run_chaos
from tests.chaos.sabotage import SABOTAGES


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=", description="Run Fanout through faults, and check it.")
    parser.add_argument("--seed", type=int, default=Options.seed, help="chooses the tasks and the faults")
    parser.add_argument("--items", type=positive, default=Options.items, help="instant items; slow ones come on top")
    parser.add_argument("--faults", type=positive, default=Options.faults, help="faults that must land")
    parser.add_argument(
        "--failovers", type=positive, default=0, help="promotions of a lagging replica; fewer checks hold"
    )
    parser.add_argument("--lease", type=positive, default=Options.lease, help="the workers' FANOUT_LEASE, in seconds")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="remove a safeguard, to see the checks fail")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if every check passes")
    arguments = vars(parser.parse_args())
    keep = arguments.pop("keep")

    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # So that workers and Postgres are stopped on the way out.
    logs.configure(Settings(log_level="error"))  # The users' client would report every outage.
    gc.set_threshold(10_000, 10, 10**9)  # A full collection of millions of runs would stall every proxy.
    folder = Path(tempfile.mkdtemp(prefix="fanout-chaos-"))
    print(f"Logs are in {folder}", file=sys.stderr)
    evidence = run_chaos(Options(**arguments), folder, progress=True)
    load = os.getloadavg()[1]
    violations = checking.violations(evidence)
    print(report(evidence, violations))
    print(f"\n{os.cpu_count()} CPUs, with a load of {load:.1f} over the last five minutes.")
    failed = any(violations.values())
    if failed or keep:
        (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    else:
        shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
