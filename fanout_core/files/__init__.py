"""Files in and out: what `--items` reads and what `--out` writes."""

from fanout_core.files.reading import INPUT_FORMATS, FileItem, read_items
from fanout_core.files.sheets import Export
from fanout_core.files.writing import (
    MEDIA_TYPES,
    check_writable,
    stream_lines,
    stream_results,
    write_lines,
    write_results,
)

__all__ = [
    "INPUT_FORMATS",
    "MEDIA_TYPES",
    "Export",
    "FileItem",
    "check_writable",
    "read_items",
    "stream_lines",
    "stream_results",
    "write_lines",
    "write_results",
]
