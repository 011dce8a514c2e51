"""What every driver does, and how the harness talks to it. Standard library only: each peer's environment imports it.

A driver is a program with three roles, named by its one argument:

setup    creates the system's tables and exits
worker   prints READY once it takes work, and runs until it is killed
client   prints READY, then answers each JSON line on its input with one on its output:
         {"tasks", "items", "seconds"}  ->  {"started", "elapsed"}, once it has seen every task close
         "outcomes"                     ->  [{"closes", "results"}, ...] for the tasks of the last request
"""

import json
import os
import sys
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

READY = "bench-ready"
# Many tasks are submitted this many at a time, as the threads of one web server would.
SUBMITTERS = 8

Result = dict[str, float]


class Outcome(TypedDict):
    """What a system stored for one task. `closes` is None for a reference that has no parent."""

    closes: int | None
    results: list[Result]


def option(name: str) -> Any:
    """Return one of the settings that the harness gave this deployment, or None."""
    return json.loads(os.environ["BENCH_OPTIONS"]).get(name)


def child(n: int, seconds: float) -> Result:
    """Do the work of item `n`. Slow items say when they ran; of instant ones, only the first does."""
    if n and not seconds:
        return {"n": n}
    start = time.time()
    time.sleep(seconds)
    return {"n": n, "start": start, "end": time.time()}


def say(line: str) -> None:
    """Write a line to the harness, even where a library has replaced `sys.stdout`."""
    print(line, file=sys.__stdout__, flush=True)


class Driver(ABC):
    """One system's version of the job: N children each store a small JSON result, and the parent closes once."""

    def setup(self) -> None:  # noqa: B027 - a system that keeps no tables has nothing to do
        """Create the system's tables."""

    def work(self) -> None:
        """Run one worker process."""
        raise NotImplementedError(f"{type(self).__name__} has no worker role")

    def connect(self) -> None:  # noqa: B027 - most clients connect on first use
        """Open what the client keeps between requests."""

    @abstractmethod
    def submit(self, items: int, seconds: float) -> Any:
        """Submit one task whose items each take `seconds`, and return a handle on it."""

    @abstractmethod
    def wait(self, task: Any) -> None:
        """Return as soon as the task has closed."""

    def wait_for_all(self, tasks: list[Any]) -> None:
        """Return as soon as every task has closed."""
        for task in tasks:
            self.wait(task)

    @abstractmethod
    def outcome(self, task: Any) -> Outcome:
        """Read back what was stored."""

    def main(self) -> None:
        """Play the role named on the command line."""
        {"setup": self.setup, "worker": self.work, "client": self._serve}[sys.argv[1]]()

    def _serve(self) -> None:
        self.connect()
        threads = ThreadPoolExecutor(SUBMITTERS)
        tasks: list[Any] = []
        say(READY)
        for request in map(json.loads, sys.stdin):
            if request == "outcomes":
                say(json.dumps([self.outcome(task) for task in tasks]))
                continue
            count, items, seconds = request["tasks"], request["items"], request["seconds"]
            started, clock = time.time(), time.perf_counter()
            # A lone task is submitted from this thread, so that a hand-over does not count as latency.
            each = map if count == 1 else threads.map
            tasks = list(each(self.submit, [items] * count, [seconds] * count))
            if count == 1:
                self.wait(tasks[0])
            else:
                self.wait_for_all(tasks)
            say(json.dumps({"started": started, "elapsed": time.perf_counter() - clock}))
