"""Real `fanout` commands and workers on one test's database, and the log that their handlers write."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from fanout_core import Fanout
from tests.support.postgres import query
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
TEST_APP = "tests.support.app:app"


class Command:
    """A running `fanout` command, in a process group of its own, with its output in files."""

    def __init__(self, arguments, environment, folder, name, under=()):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*under, sys.executable, "-m", "fanout_core", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def logs(self, event=None):
        """Its JSON log lines so far: all of them, or those of one event."""
        lines = [json.loads(line) for line in self.stderr.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if event in (None, line["event"])]

    def wait_for_log(self, event, count=1):
        wait_until(lambda: len(self.logs(event)) >= count, timeout=60, message=lambda: self.stderr)
        return self.logs(event)

    def children(self):
        return psutil.Process(self.pid).children()

    def signal_all(self, number):
        """Signal it and its processes at once, as the loss of a pod or a Ctrl-C does."""
        os.killpg(self.pid, number)

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def terminate(self):
        """SIGTERM it, and return its exit status."""
        self.process.terminate()
        return self.wait()


class Fleet:
    """`client` is an app with no jobs of its own. Upper-case keywords are environment variables."""

    def __init__(self, url, folder):
        self.url = url
        self.folder = folder
        self.client = Fanout(url)
        self._commands = []
        self._run_log = folder / "runs.jsonl"
        self._run_log.touch()
        # Cached bytecode takes a sixth off the start of each of the suite's many processes.
        left_out = ("FANOUT_", "PYTHONDONTWRITEBYTECODE")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)} | {
            "FANOUT_DATABASE_URL": url,
            "FANOUT_APP": TEST_APP,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "RUN_LOG": str(self._run_log),
        }

    def start(self, *arguments, under=(), **environment):
        """Start a command, perhaps `under` another. A variable set to None is left out."""
        merged = {name: str(value) for name, value in (self.environment | environment).items() if value is not None}
        self._commands.append(Command(arguments, merged, self.folder, f"{arguments[0]}-{len(self._commands)}", under))
        return self._commands[-1]

    def run(self, *arguments, **environment):
        """Run a command to its end, and return it with `returncode` set."""
        command = self.start(*arguments, **environment)
        command.returncode = command.wait(120)
        return command

    def on_a_terminal(self, *arguments):
        """Run a command that must succeed, and return what it showed."""
        screen, terminal = pty.openpty()
        command = [sys.executable, "-m", "fanout_core", *arguments]
        environment = self.environment | {"TERM": "xterm", "COLUMNS": "120"}
        with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment, cwd=self.folder) as process:
            os.close(terminal)
            shown = b""
            with suppress(OSError):
                while chunk := os.read(screen, 65536):
                    shown += chunk
        os.close(screen)
        assert process.returncode == 0, shown.decode()
        return shown.decode()

    def worker(self, *arguments, processes=1, threads=8, ready=True, **environment):
        command = self.start("worker", "--processes", processes, "--threads", threads, *arguments, **environment)
        if ready:
            command.wait_for_log("worker_ready")
        return command

    def workers(self, count, *arguments, **options):
        started = [self.worker(*arguments, ready=False, **options) for _ in range(count)]
        for command in started:
            command.wait_for_log("worker_ready")
        return started

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def notes(self, event=None, task=None, **fields):
        """The run log's lines, of one event, task and so on if those are given."""
        wanted = fields | ({"event": event} if event else {}) | ({"task": task.id} if task else {})
        lines = map(json.loads, self._run_log.read_text().split("\n")[:-1])
        return [line for line in lines if all(line.get(name) == value for name, value in wanted.items())]

    def wait_for_notes(self, event, count=1, task=None, timeout=60, **fields):
        wait_until(lambda: len(self.notes(event, task, **fields)) >= count, timeout=timeout, message=self.output)
        return self.notes(event, task, **fields)

    def peak(self, start="start", end="end"):
        """The most runs that the log shows at once."""
        running = peak = 0
        for line in sorted(self.notes(), key=lambda line: line["at"]):
            running += (line["event"] == start) - (line["event"] == end)
            peak = max(peak, running)
        return peak

    def query(self, statement, parameters=None):
        return query(self.url, statement, parameters)

    def miscounted(self, closed_within="100 years"):
        """The tasks whose counters differ from their item rows, in one snapshot."""
        return self.query(
            """SELECT t.id, t.total, t.succeeded, t.failed, t.cancelled, i.*
               FROM fanout.task t, LATERAL (
                   SELECT count(*) AS total, count(*) FILTER (WHERE state = 'succeeded') AS succeeded,
                       count(*) FILTER (WHERE state = 'failed') AS failed,
                       count(*) FILTER (WHERE state = 'cancelled') AS cancelled
                   FROM fanout.item WHERE task_id = t.id) i
               WHERE (t.listed, t.succeeded, t.failed, t.cancelled) <> (i.total, i.succeeded, i.failed, i.cancelled)
                   AND (t.closed_at < now() - %s::interval) IS NOT TRUE""",
            [closed_within],
        )

    def closes(self, task):
        """How many times the task has closed."""
        return self.query(
            """SELECT count(*) FROM fanout.event
               WHERE task_id = %s AND kind = 'state' AND data ->> 'state' IN ('completed', 'failed', 'cancelled')""",
            [task.id],
        )[0][0]

    def output(self):
        return "\n".join(f"--- {command.process.args[3:]}\n{command.stderr[-3000:]}" for command in self._commands)

    def close(self):
        for command in self._commands:
            with suppress(ProcessLookupError, PermissionError):
                command.signal_all(signal.SIGKILL)
            command.wait()
        self.client.close()
        print(self.output())  # pytest shows it if the test failed.
