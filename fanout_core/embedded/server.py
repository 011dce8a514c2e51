"""One Postgres server, as a child of this process."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import psutil

from fanout_core.embedded import history
from fanout_core.embedded.account import Account
from fanout_core.embedded.binaries import bundled_binaries, copy_bundled_binaries
from fanout_core.embedded.locks import opened, try_lock
from fanout_core.model.errors import FanoutError

StopMode = Literal["smart", "fast", "immediate"]

_STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
# Without TCP the port only names the socket file.
_DEFAULT_PORT = 5432
# A start takes some tens of milliseconds, and every command waits for it.
_POLL_SECONDS = 0.01
# Long enough to replay or flush a full write-ahead log on a slow disk.
_PATIENCE_SECONDS = 120


class PostgresServer:
    """A cluster in `folder`, and its server. As a context manager, it starts and stops it.

    `binaries` is the folder of `postgres` and `initdb`, by default the bundled ones. `settings` are server parameters.
    Only the caller can connect, through a Unix socket, unless `port` is given: that admits every local user with no
    password, on 127.0.0.1, and is meant for throwaway data.
    """

    def __init__(
        self,
        folder: Path,
        *,
        binaries: Path | None = None,
        settings: Mapping[str, str | int] | None = None,
        port: int | None = None,
    ) -> None:
        self.folder = folder.resolve()
        self.binaries = (binaries or bundled_binaries()).absolute()
        self.settings = dict(settings or {})
        self.port = port
        self.data_folder = self.folder / "data"
        self.log_path = self.folder / "postgres.log"
        self._may_copy_binaries = binaries is None
        self._account = Account.for_server()
        self._process: subprocess.Popen[bytes] | None = None
        self._history = ""

        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        identity = self.folder.stat()
        if identity.st_uid != os.geteuid():
            raise FanoutError(f"the database in {self.folder} belongs to another user (uid {identity.st_uid})")
        # A socket's path is limited to about 100 bytes, which rules out the folder itself and $TMPDIR.
        # The name follows from the folder, so that every process and every start has the same URL.
        self._runtime_folder = Path(f"/tmp/fanout-{identity.st_uid}-{identity.st_dev:x}-{identity.st_ino:x}")
        self._socket_folder = self._runtime_folder / "socket"

    @property
    def url(self) -> str:
        """The libpq URL of the database `postgres`, as its superuser."""
        if self.port is not None:
            return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        return f"postgresql://postgres@/postgres?host={self._socket_folder}&port={_DEFAULT_PORT}"

    @property
    def pid(self) -> int | None:
        """The process id of the postmaster, or None if it is not running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> None:
        """Create the cluster if there is none, and return once it accepts connections.

        A server that an earlier owner left running in this folder is stopped first.
        """
        if self.pid is not None:
            return
        try:
            if self.data_folder.exists():
                self._stop_abandoned_server()
            self._make_runtime_folder()
            binaries = self._runnable_binaries()
            if not self.data_folder.exists():
                self._create_cluster(binaries)
            self._run_server(binaries)
        except BaseException as error:
            self.stop("immediate")
            if isinstance(error, OSError):
                raise self._failure(str(error)) from error
            raise

    def stop(self, mode: StopMode = "fast") -> None:
        """Stop the server and wait for it. The modes are pg_ctl's: after "immediate", the next start recovers."""
        if self._process is not None:
            self._process.send_signal(_STOP_SIGNALS[mode])
            try:
                self._process.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.send_signal(_STOP_SIGNALS["immediate"])
                self._process.wait()
            self._process = None
            history.keep(self.data_folder, self._history)
        shutil.rmtree(self._runtime_folder, ignore_errors=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _stop_abandoned_server(self) -> None:
        # Every server process inherits a lock on the data folder. The pid file alone would mislead: in a container,
        # or after a reboot, its number soon belongs to something else.
        with opened(self.data_folder) as data:
            if not try_lock(data):
                with suppress(psutil.Error, IndexError):
                    postmaster = psutil.Process(int(self._pid_file_lines()[0]))
                    if postmaster.name() == "postgres":
                        postmaster.send_signal(_STOP_SIGNALS["fast"])
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not try_lock(data):
                if time.monotonic() > deadline:
                    raise self._failure("an earlier server is still using it")
                time.sleep(_POLL_SECONDS)
            (self.data_folder / "postmaster.pid").unlink(missing_ok=True)

    def _make_runtime_folder(self) -> None:
        shutil.rmtree(self._runtime_folder, ignore_errors=True)
        # This fails if another user holds the name, so the socket never lands in a stranger's folder.
        self._runtime_folder.mkdir(mode=0o700)
        if self._account.uid is not None:
            self._runtime_folder.chmod(0o755)
        self._socket_folder.mkdir(mode=0o700)
        self._account.take(self._socket_folder)

    def _runnable_binaries(self) -> Path:
        if self._may_copy_binaries and not self._account.can_run(self.binaries / "postgres"):
            return copy_bundled_binaries(self._runtime_folder / "binaries")
        return self.binaries

    def _create_cluster(self, binaries: Path) -> None:
        # Built under another name and renamed, so that `data` is either whole or absent.
        for unfinished in self.folder.glob("unfinished-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self.folder))
        account = Account.for_initdb()
        account.take(draft)
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-instructions"]
        if self.settings.get("fsync") == "off":
            options.append("--no-sync")
        with opened(draft) as data, self.log_path.open("ab") as log:
            log_start = log.tell()
            command = [str(binaries / "initdb"), "-D", account.path_to(draft, data), *options]
            if account.spawn(command, log, inherit=[data]).wait() != 0:
                raise self._logged_failure(log_start)
        draft.rename(self.data_folder)

    def _run_server(self, binaries: Path) -> None:
        self._history = history.resume(self.data_folder)
        settings = {
            "fanout.history": self._history,
            "listen_addresses": "" if self.port is None else "127.0.0.1",
            "port": self.port or _DEFAULT_PORT,
            "unix_socket_directories": self._socket_folder,
            **self.settings,
        }
        self._account.take(self.data_folder)
        # Postgres refuses a data folder that others can read, which is how a copied or unpacked one often arrives.
        self.data_folder.chmod(0o700)
        with opened(self.data_folder) as data, self.log_path.open("ab") as log:
            if not try_lock(data):
                raise self._failure("another server is using it")
            log_start = log.tell()
            command = [str(binaries / "postgres"), "-D", self._account.path_to(self.data_folder, data)]
            command += [f"--{name}={value}" for name, value in settings.items()]
            self._process = self._account.spawn(command, log, inherit=[data])
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._pid_file_lines()[-1:] != ["ready"]:
            if self._process.poll() is not None:
                raise self._logged_failure(log_start)
            if time.monotonic() > deadline:
                raise self._failure(f"it was not ready after {_PATIENCE_SECONDS} s (see {self.log_path})")
            time.sleep(_POLL_SECONDS)

    def _pid_file_lines(self) -> list[str]:
        """The first is the postmaster's process id, and the last its state."""
        try:
            text = (self.data_folder / "postmaster.pid").read_text(errors="replace")
        except FileNotFoundError:
            return []
        return [line.strip() for line in text.splitlines()]

    def _logged_failure(self, log_start: int) -> FanoutError:
        with self.log_path.open("rb") as log:
            log.seek(log_start)
            text = log.read().decode(errors="replace").strip()
        cause = re.search(r"(?:FATAL|PANIC|error): +(.+)", text) or re.search(r"(.+)", text)
        return self._failure(f"{cause[1] if cause else 'it exited'} (see {self.log_path})")

    def _failure(self, cause: str) -> FanoutError:
        return FanoutError(f"cannot start Postgres in {self.folder}: {cause}")
