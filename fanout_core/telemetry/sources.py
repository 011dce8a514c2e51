"""Keeping the program's source as it was imported, so that a traceback shows the code that ran and not a later edit."""

import linecache
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")

kept: set[str] = set()  # The program's own files.


def keep_all() -> None:
    """Keep the modules that are loaded, and from now on each as it is imported."""
    if _Finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        for module in list(sys.modules.values()):
            # Asking a lazy module for an attribute would load it.
            if issubclass(type(module), ModuleType):
                keep(object.__getattribute__(module, "__dict__").get("__file__"))


def keep(file: object) -> None:
    """Keep a file as it is now, unless it is a library's."""
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_LIBRARIES) or "-packages" in file:
        return
    # A notebook's cell has no file, and has its lines here already.
    if Path(file).is_file() and (lines := linecache.updatecache(file)):
        linecache.cache[file] = (0, None, lines, file)  # An entry with no time is never checked against its file.
        kept.add(file)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if spec := PathFinder.find_spec(name, path, target):
            keep(spec.origin)
        return spec
