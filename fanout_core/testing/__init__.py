"""Testing a job: one handler with no database, or a whole task on a throwaway Postgres."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fanout_core.testing.handler import ItemRun, call_handler
    from fanout_core.testing.throwaway import throwaway_worker
else:
    _MODULES = {"ItemRun": "handler", "call_handler": "handler", "throwaway_worker": "throwaway"}

    def __getattr__(name: str) -> object:
        # pytest loads the plugin in this package for every run, and must not pay for Dramatiq and SQLAlchemy.
        if name in _MODULES:
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["ItemRun", "call_handler", "throwaway_worker"]
