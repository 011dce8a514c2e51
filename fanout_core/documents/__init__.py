"""What `ctx.read_document` returns, and how to find documents for it. Start reading at reading.py."""

from importlib import import_module
from typing import TYPE_CHECKING

from fanout_core.documents.values import SUFFIXES, Document, Page

if TYPE_CHECKING:
    from fanout_core.documents.folders import check_folder, list_folder
else:

    def __getattr__(name: str) -> object:
        # These bring in the settings, which a parser's process has no use for.
        if name in __all__:
            return getattr(import_module("fanout_core.documents.folders"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["SUFFIXES", "Document", "Page", "check_folder", "list_folder"]
