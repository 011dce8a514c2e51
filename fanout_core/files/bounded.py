"""Run a parser in a process of its own, so that a file which takes too much memory or time fails alone.

The parser is a generator. Its process works only while the caller waits for more, and so is watched all the time.
Processes are kept for the next file, since starting one takes longer than parsing most.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

from fanout_core.model.errors import InvalidInput

T = TypeVar("T")

# Bytes that the process may hold, and seconds of processor time that it may take to get any further.
MEMORY = 700 * 2**20
SECONDS = 30.0
# Parsing never waits, so more processes than cores would only take memory.
_PROCESSES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_IDLE_SECONDS = 30
_WATCH_SECONDS = 0.02
_START = "import sys; sys.path[:] = sys.argv[3:]; from fanout_core.files.bounded import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
# ONNX Runtime would report its use to its maker.
_PRIVATE = {"ORT_DISABLE_TELEMETRY": "1"}


def stream(parser: Callable[..., Iterator[T]], *arguments: Any, check: Callable[[], object]) -> Generator[T, Any, None]:
    """Yield what `parser(*arguments)` yields, and raise what it raises. Passing a bound is an InvalidInput.

    `check` is called many times a second. It raises to end the work.
    """
    with ExitStack() as stack:
        with _pool.place(check):
            process = stack.enter_context(_pool.process())
            values, end = process.ask((parser, arguments), check)
        while end is None:
            yield from values
            with _pool.place(check):
                values, end = process.ask(None, check)
    yield from values
    if not isinstance(end, StopIteration):
        raise end


def allow(memory: int = 0, seconds: float = 0) -> None:
    """A parser calls this to say that it is getting further, or that the rest of this file needs higher bounds."""
    if _caller is not None:
        _caller.send(("allow", memory, seconds))


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=os.environ | _ONE_THREAD | _PRIVATE,
                start_new_session=True,  # Ctrl-C is for the caller, which may want this file finished.
            )
        self._line = Connection(ours.detach())
        self._usage = psutil.Process(self._child.pid)
        self._memory, self._seconds = MEMORY, SECONDS
        self.idle_since = 0.0

    def ask(self, request: object, check: Callable[[], object]) -> tuple[list[Any], BaseException | None]:
        """The next values, and what ended the parser if it has ended. A request of None goes on with the last one."""
        try:
            if request is not None:
                self._memory, self._seconds = MEMORY, SECONDS
            self._line.send(request)
            while (reply := self._reply(check))[0] == "allow":
                self._memory, self._seconds = max(self._memory, reply[1]), max(self._seconds, reply[2])
        except (EOFError, BrokenPipeError, ConnectionResetError, psutil.NoSuchProcess):
            code = self._child.wait()
            if -code in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP, signal.SIGFPE):
                raise InvalidInput(f"the file crashed its parser ({signal.Signals(-code).name})") from None
            # Not the file's fault, as far as anyone knows: the machine may have run out of memory.
            raise ChildProcessError(f"the process that reads files was ended, with status {code}") from None
        return reply[1], reply[2]

    def _reply(self, check: Callable[[], object]) -> Any:
        began = self._busy_seconds()
        while True:
            check()
            ready = self._line.poll(_WATCH_SECONDS)
            if self._usage.memory_info().rss > self._memory:
                raise InvalidInput(f"reading the file takes more than {self._memory >> 20:,} MiB of memory")
            if ready:
                return self._line.recv()
            if self._busy_seconds() - began > self._seconds:
                raise InvalidInput(f"reading the file got no further in {self._seconds:g} s")

    def _busy_seconds(self) -> float:
        """Not the clock's, so that a busy machine fails no good file."""
        times = self._usage.cpu_times()
        return times.user + times.system

    def is_reusable(self) -> bool:
        """It must be alive, with room for the next file, and must not be about to leave for want of work."""
        with suppress(psutil.Error):
            fresh = time.monotonic() - self.idle_since < _IDLE_SECONDS - 5
            return fresh and self._child.poll() is None and self._usage.memory_info().rss < MEMORY // 2
        return False

    def end(self) -> None:
        self._child.kill()
        self._child.wait()
        self._line.close()


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._places = threading.Semaphore(_PROCESSES)
        self._idle: list[_Process] = []

    @contextmanager
    def place(self, check: Callable[[], object]) -> Iterator[None]:
        """The right to have a process work. A caller that pauses between values holds none."""
        while not self._places.acquire(timeout=5 * _WATCH_SECONDS):
            check()
        try:
            yield
        finally:
            self._places.release()

    @contextmanager
    def process(self) -> Iterator[_Process]:
        """A process that is kept if the block ends well, and killed if not."""
        process = self._take()
        try:
            yield process
        except BaseException:
            process.end()
            raise
        process.idle_since = time.monotonic()
        self._idle.append(process)

    def _take(self) -> _Process:
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_reusable():
                process.end()
            return process
        return _Process()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().end()


_pool = _Pool()
atexit.register(_pool.close)
os.register_at_fork(after_in_child=_pool.forget)
_caller: "Connection[Any, Any] | None" = None


def serve() -> None:
    """The process's own side."""
    global _caller
    _caller = Connection(int(sys.argv[1]))
    threading.Thread(target=_leave_with, args=(int(sys.argv[2]),), daemon=True).start()
    while _caller.poll(_IDLE_SECONDS):
        parser, arguments = _caller.recv()
        values = parser(*arguments)
        while True:
            batch, end = _next_values(values)
            _caller.send(("values", batch, end))
            if end is not None:
                break
            _caller.recv()


def _next_values(values: Iterator[Any]) -> tuple[list[Any], Exception | None]:
    batch, began = [], time.monotonic()
    try:
        while time.monotonic() - began < 0.1:
            batch.append(next(values))
    except Exception as error:
        try:
            return batch, pickle.loads(pickle.dumps(error))
        except Exception:
            return batch, RuntimeError(f"{type(error).__name__}: {error}")
    return batch, None


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
