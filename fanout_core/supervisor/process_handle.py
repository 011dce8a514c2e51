"""The supervisor's handle on one of its processes."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict

import psutil

from fanout_core.runtime.broker.lease import new_id
from fanout_core.runtime.shared_state import SharedState
from fanout_core.supervisor import orphans
from fanout_core.supervisor.process import ProcessOptions
from fanout_core.supervisor.self_check import Trouble
from fanout_core.telemetry.tally import Tally

# Ctrl-C reaches the whole process group, and it is the supervisor's to act on. Fanout's own imports come after that.
_BOOT = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    # As in fanout_core.__main__, the garbage collector leaves the imports alone.
    "import gc; gc.disable(); from fanout_core.supervisor.process import main; gc.freeze(); gc.enable(); main()"
)


class ProcessHandle:
    """`kill_at` is the end of its grace period, once it has been told to drain."""

    def __init__(
        self, options: Callable[..., ProcessOptions], environment: Mapping[str, str], output: int | None
    ) -> None:
        self.id = new_id()
        self.kill_at = math.inf
        self.killed = False
        self.trouble: Trouble | None = None
        self._since: dict[str, float] = {}
        self._unread = b""
        self._reports, reporting = os.pipe()
        os.set_blocking(self._reports, False)
        try:
            with tempfile.TemporaryFile() as file:
                self.shared = SharedState(file.fileno())
                given = options(process_id=self.id, shared_descriptor=file.fileno(), report_descriptor=reporting)
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _BOOT, json.dumps(asdict(given))],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**environment, orphans.MARK: str(self.id)},
                    pass_fds=(file.fileno(), reporting, given.source_descriptor),
                )
        except OSError:
            os.close(self._reports)
            raise
        finally:
            os.close(reporting)

    @property
    def retiring(self) -> bool:
        return self.kill_at < math.inf

    def retire(self, grace: float) -> None:
        """Have it claim nothing more, and exit once its running items have ended."""
        self.shared.drain()
        self.kill_at = min(self.kill_at, time.monotonic() + grace)
        if not self.shared.ready:
            self.kill_at = time.monotonic()  # It may be importing for a long while yet, and it holds nothing.

    def kill(self) -> None:
        """Kill it and whatever its handlers started, which would otherwise go on outside any cap."""
        self.killed = True
        with suppress(psutil.Error):
            orphans.kill_tree(psutil.Process(self.process.pid))
        self.process.kill()

    def stopped_for(self, now: float) -> float:
        """For how many seconds on end a signal has been seen to hold it."""
        stopped = False
        with suppress(psutil.Error):
            stopped = now - self.shared.pulse > 1 and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return self.lasted("stopped", stopped, now)

    def stuck_for(self, now: float) -> float:
        """For how many seconds on end it has left its claims untended, though nothing keeps the GIL."""
        return self.lasted("stuck", now - self.shared.pulse > 2 and now - self.shared.responded_at < 2, now)

    def lasted(self, condition: str, holds: bool, now: float) -> float:
        """For how many seconds on end the named condition has been seen to hold."""
        if not holds:
            self._since.pop(condition, None)
            return 0
        return now - self._since.setdefault(condition, now)

    def cause_of_death(self) -> str:
        code = self.process.returncode
        if code >= 0:
            return f"its process exited with status {code}"
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return f"its process was killed by {name}" + (" (often: out of memory)" if name == "SIGKILL" else "")

    def read_reports(self, tally: Tally) -> None:
        with suppress(BlockingIOError):
            while received := os.read(self._reports, 1 << 16):
                self._unread += received
        *reports, self._unread = self._unread.split(b"\n")
        for report in reports:
            counts, trouble = json.loads(report)
            tally.add(counts)
            self.trouble = trouble and Trouble(*trouble)

    def close(self) -> None:
        os.close(self._reports)
