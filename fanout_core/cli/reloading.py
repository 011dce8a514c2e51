"""Starting `fanout dev` afresh when the app's code changes."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fanout_core.cli.display import say
from fanout_core.telemetry import sources

_LOOK_EVERY = 0.5  # Seconds.
_TRY_IMPORT = """
import os, sys
from fanout_core.model.errors import FanoutError
from fanout_core.supervisor.loading import load_app
try:
    load_app(sys.argv[1])
except FanoutError as error:
    print(error, file=sys.stderr, flush=True)
    os._exit(1)
os._exit(0)
"""


class Edits:
    """Watches the folders of the app's own modules, and the packages in them, since a handler may import any."""

    def __init__(self, app_spec: str) -> None:
        self._app_spec = app_spec
        self._folders = {Path(file).parent for file in sources.kept}
        self._seen = self._look()
        self._looked_at = time.monotonic()

    def call_for_reload(self) -> bool:
        """Whether a file has changed and the app still imports. A half-written edit ends nothing."""
        if time.monotonic() - self._looked_at < _LOOK_EVERY:
            return False
        before, self._seen, self._looked_at = self._seen, self._look(), time.monotonic()
        if self._seen == before:
            return False
        trial = subprocess.run([sys.executable, "-P", "-c", _TRY_IMPORT, self._app_spec], stdin=subprocess.DEVNULL)
        if trial.returncode > 0:
            say("The edited app cannot be imported, so the earlier code goes on running.", "yellow")
        return trial.returncode == 0

    def _look(self) -> dict[Path, int]:
        times = {}
        for file in {file for folder in self._folders for file in _modules_in(folder)}:
            with suppress(OSError):
                times[file] = file.stat().st_mtime_ns
        return times


def restart(port: int) -> NoReturn:
    """Become the same command again. Modules cannot be imported afresh with any safety in a process that has them."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--port", str(port)])


def _modules_in(folder: Path) -> Iterator[Path]:
    yield from folder.glob("[!.]*.py")
    for marker in folder.glob("*/__init__.py"):
        yield from marker.parent.rglob("[!.]*.py")
