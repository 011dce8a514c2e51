"""Keeping the program's source as it was first imported.

So a traceback shows the code that ran and not a later edit, and all the processes of a worker run the same code.
"""

import fcntl
import json
import linecache
import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")

kept: dict[str, list[str]] = {}  # The lines of the program's own files.


class Journal:
    """The source that a worker's processes share, in a file that they append to. A path's first entry counts."""

    def __init__(self, descriptor: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._first: dict[str, list[str]] = {}
        self._read = 0

    def first(self, file: str, lines: list[str]) -> list[str]:
        """The file's lines as any process first had them, which are these if none has."""
        if file not in self._first:
            self._catch_up()
        if file not in self._first:
            os.write(self._descriptor, f"{json.dumps([file, lines])}\n".encode())
            self._catch_up()
        return self._first.get(file, lines)

    def _catch_up(self) -> None:
        start = self._read
        new = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - start, start)
        whole = new[: new.rfind(b"\n") + 1]
        for entry in whole.splitlines():
            self._first.setdefault(*json.loads(entry))
        self._read = start + len(whole)


_journal: Journal | None = None


def follow(journal: Journal) -> None:
    """From now on, import the program's files as the journal has them."""
    global _journal
    _journal = journal


def keep_all() -> None:
    """Keep the modules that are loaded, and from now on each as it is imported."""
    if _Finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        for module in list(sys.modules.values()):
            # Asking a lazy module for an attribute would load it.
            if issubclass(type(module), ModuleType):
                keep(object.__getattribute__(module, "__dict__").get("__file__"))


def keep(file: object) -> bool:
    """Keep a file, unless it is a library's. Returns whether it has been edited since the journal got it."""
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_LIBRARIES) or "-packages" in file:
        return False
    if not Path(file).is_file():  # A notebook's cell has no file, and has its lines here already.
        return False
    now = linecache.updatecache(file)
    lines = kept[file] = _journal.first(file, now) if _journal else now
    linecache.cache[file] = (0, None, lines, file)  # An entry with no time is never checked against its file.
    return lines != now


class _KeptLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code("".join(kept[self.path]), self.path)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (spec := PathFinder.find_spec(name, path, target)) and spec.origin and keep(spec.origin):
            spec.loader = _KeptLoader(name, spec.origin)
        return spec
