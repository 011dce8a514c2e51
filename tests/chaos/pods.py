"""A stand-in for a pod: one `fanout worker` behind a proxy of its own, started again when it ends."""

import signal
import threading
from contextlib import suppress

import psutil

from tests.support.fleet import Command
from tests.support.processes import is_running

THREADS = 8


class Pod:
    """One fault at a time holds `signals`, and one holds `network`, so the two sorts can overlap."""

    def __init__(self, name, proxy, processes, environment, folder):
        self.name = name
        self.proxy = proxy
        self.signals = threading.Lock()
        self.network = threading.Lock()
        self.commands = []
        self._arguments = ["worker", "--processes", processes, "--threads", THREADS]
        self._environment = environment | {"FANOUT_DATABASE_URL": proxy.url}
        self._folder = folder

    @property
    def worker(self):
        return self.commands[-1]

    @property
    def is_well(self):
        return not (self.signals.locked() or self.network.locked())

    def start(self):
        name = f"{self.name}-{len(self.commands)}"
        self.commands.append(Command(self._arguments, self._environment, self._folder, name))

    def replace(self):
        """Wait for the worker to end, and for a new one to be ready."""
        self.worker.wait()
        self.start()
        self.worker.wait_for_log("worker_ready")

    def processes(self):
        """The supervisor's live processes, by pid."""
        with suppress(psutil.NoSuchProcess):
            return {child.pid: child for child in self.worker.children() if is_running(child)}
        return {}

    def close(self):
        if self.commands and self.worker.process.returncode is None:
            self.worker.signal_all(signal.SIGKILL)
            self.worker.wait()
