"""Starting a Dramatiq Worker so that it can be stopped at any time afterwards."""

import time

import dramatiq


def start(worker: dramatiq.Worker) -> None:
    """Return once all its threads run. Each sets its own flag as it begins, which would undo an earlier `stop`."""
    worker.start()
    while not all(thread.running for thread in [*worker.consumers.values(), *worker.workers]):
        time.sleep(0.001)
