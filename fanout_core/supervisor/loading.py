"""Importing the app that `--app` names."""

import importlib
import signal
import sys
import traceback
from contextlib import chdir
from pathlib import Path

from fanout_core.api import Fanout
from fanout_core.model.encoding import describe
from fanout_core.model.errors import InvalidInput
from fanout_core.telemetry import sources

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE)


def load_app_aside(spec: str) -> Fanout:
    """For a process that runs no handler. It keeps its folder and its signals, whatever the import does to them."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        with chdir(Path.cwd()):
            return load_app(spec)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def load_app(spec: str) -> Fanout:
    """Import `module:attribute`, with the current folder importable. The attribute defaults to `app`."""
    module_name, _, attribute = spec.partition(":")
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    del sys.argv[1:]  # They are Fanout's, and a script may parse its own as it is imported.
    sources.keep_all()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        reason = " ".join(describe(error).split())
        raise InvalidInput(f"cannot import the app {spec!r}: {reason}{_place(error)}", "app") from None
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, Fanout):
        found = [name for name, value in vars(module).items() if isinstance(value, Fanout)]
        hint = f"; did you mean {module_name}:{found[0]}?" if found else ""
        raise InvalidInput(f"the module {module_name!r} has no Fanout app named {attribute or 'app'!r}{hint}", "app")
    return app


def _place(error: BaseException) -> str:
    """The last line of module-level code that ran, which is the user's more often than the line that raised."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
