"""The handlers' run log, read as it grows."""

import json
import sys
import threading
from dataclasses import dataclass


@dataclass(slots=True)
class Run:
    """One call of a handler, a manager's listing or on_finish. `worker` is its supervisor's pid."""

    token: int
    task: int
    position: int
    attempt: int
    worker: int
    pid: int
    admitted: float
    start: float
    end: float | None = None
    ending: str | None = None
    step: int | None = None
    cached: int | None = None  # The run that computed its cached step,
    computed: float | None = None  # and when it did so itself.
    answers: tuple = ()  # The numbers of those that it had from the provider.
    limit: str | None = None
    asked: float | None = None
    entered: float | None = None
    left: float | None = None
    pays: bool = False  # It was about to call `ctx.spend`,
    paid: float | None = None  # and that returned.

    def __str__(self):
        return f"run {self.token} (task {self.task}, position {self.position}, pid {self.pid}, at {self.start:.3f})"


class RunLog:
    """`last_seen` is when each process last wrote, and `doubled` the runs whose claim had already been run."""

    def __init__(self, path):
        self.runs = {}
        self.doubled = []
        self.last_seen = {}
        self.outage_errors = 0
        self.path = path
        self._offset = 0
        self._unended = {}
        self._lock = threading.Lock()

    def catch_up(self):
        """Read what is new, and return the runs that have started and not ended."""
        with self._lock, self.path.open("rb") as log:
            log.seek(self._offset)
            lines = log.read().split(b"\n")[:-1]
            self._offset += sum(map(len, lines)) + len(lines)
            for fields in json.loads(b"[" + b",".join(lines) + b"]"):
                self._add(**fields)
            return list(self._unended.values())

    def _add(self, event, run, at, **fields):
        if event == "start":
            if run in self.runs:
                self.doubled.append(self.runs[run])
            self.runs[run] = self._unended[run] = Run(run, start=at, **fields)
        run = self.runs[run]
        self.last_seen[run.worker, run.pid] = at
        if event == "end":
            run.end, run.ending = at, sys.intern(fields["ending"])
            self.outage_errors += run.ending == "outage"
            self._unended.pop(run.token, None)
        elif event == "step":
            run.step = fields["value"]
        elif event == "cached":
            run.cached = fields["value"]
        elif event == "computed":
            run.computed = at
        elif event == "answer":
            run.answers += (fields["number"],)
        elif event == "enter":
            run.limit, run.asked, run.entered = fields["limit"], fields["asked"], at
        elif event == "leave":
            run.left = at
        elif event == "pay":
            run.pays = True
        elif event == "paid":
            run.paid = at
