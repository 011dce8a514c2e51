"""Results to a file or a stream, in the format asked for."""

import errno
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fanout_core.files import storage
from fanout_core.files.columns import Table
from fanout_core.files.csv_output import csv_lines
from fanout_core.files.extra import require_xlsx
from fanout_core.files.sheets import Layout
from fanout_core.files.storage import Place
from fanout_core.files.xlsx_output import laid_out_chunks, xlsx_chunks
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import FanoutError, InvalidInput
from fanout_core.model.values import ItemRecord

MEDIA_TYPES = {
    "jsonl": "application/x-ndjson",
    "csv": "text/csv; charset=utf-8",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}
# Bytes gathered before a chunk is yielded: a server changes threads for each one.
CHUNK_SIZE = 64 * 1024

Records = Callable[[], Iterable[ItemRecord]]


def stream_results(
    records: Records, format: str, warnings: list[str] | None = None, *, layout: Layout | None = None
) -> Generator[bytes, None, None]:
    """Return the bytes of a "jsonl", "csv" or "xlsx" file, in chunks; warnings go in the file and in `warnings`.

    A format that cannot be written raises at once, before a response has begun. `records` is called once.
    A `layout` takes the records, and yields a workbook's rows as a job's `workbook` function does.
    """
    if format not in MEDIA_TYPES:
        raise InvalidInput(f"unknown format {format!r}; use one of {', '.join(MEDIA_TYPES)}", "format")
    if format == "xlsx":
        require_xlsx("xlsxwriter")
    return _chunks(records, format, [] if warnings is None else warnings, layout)


def write_results(records: Records, path: Place, *, stdout: int = 1, layout: Layout | None = None) -> list[str]:
    """Write CSV, xlsx or else JSON Lines, by the ending, and return warnings. Replaces a file whole or not at all.

    `path` may be an object store's URL.
    `stdout` is the descriptor that "-" and the other names of standard output stand for.
    """
    warnings: list[str] = []
    _write(stream_results(records, _format_of(path), warnings, layout=layout), path, stdout)
    return warnings


def stream_lines(values: Iterable[Any]) -> Generator[bytes, None, None]:
    """Any values as the bytes of a JSON Lines file, in chunks."""
    yield from _gathered(f"{dumps(value)}\n".encode() for value in values)


def write_lines(values: Iterable[Any], path: Place, *, stdout: int = 1) -> None:
    """Write them as `write_results` writes its file."""
    _write(stream_lines(values), path, stdout)


def _write(chunks: Generator[bytes, None, None], path: Place, stdout: int) -> None:
    check_writable(path)
    try:
        with closing(chunks), _destination(path, stdout) as file:
            file.writelines(chunks)
    except BrokenPipeError:
        raise  # The reader has had enough, as `head` does; that is the caller's to pass over.
    except OSError as error:
        raise FanoutError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Place) -> None:
    """Raise now if `write_results` could not write to `path`. Changes nothing."""
    if _format_of(path) == "xlsx":
        require_xlsx("xlsxwriter")
    try:
        if storage.is_url(path):
            _try_writing_beside(storage.checked_url(str(path)))
            return
        path = Path(path)
        if (descriptor := _descriptor(path)) is not None:
            os.fstat(descriptor)
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # Since Python 3.14 the questions below answer no, whatever is wrong with the path.
        if path.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        if not _is_stream(path):
            folder = Path(os.path.realpath(path)).parent
            if not folder.is_dir():
                raise OSError(errno.ENOENT, f"there is no folder {folder}")
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror or error}", "out") from None


def _try_writing_beside(url: str) -> None:
    """A store says whether it takes an object only when it is given one."""
    if url.count("/") < 3:
        raise OSError(errno.EISDIR, "it is a bucket")
    trial = storage.join(url.rpartition("/")[0], f".fanout-{secrets.token_hex(8)}.part")
    with storage.replacing(trial):
        pass
    with suppress(PermissionError):  # Some accounts may only add.
        storage.remove(trial)


def _format_of(path: Place) -> str:
    return {".csv": "csv", ".xlsx": "xlsx"}.get(Path(path).suffix.lower(), "jsonl")


def _chunks(records: Records, format: str, warnings: list[str], layout: Layout | None) -> Generator[bytes, None, None]:
    if format == "jsonl":
        yield from stream_lines(map(_line, records()))
        return
    if format == "xlsx" and layout:
        yield from laid_out_chunks(layout(records()), warnings)
        return
    with tempfile.TemporaryFile() as spool:
        table = Table(records(), spool)
        yield from _gathered(csv_lines(table, warnings)) if format == "csv" else xlsx_chunks(table, warnings)


def _line(record: ItemRecord) -> dict[str, Any]:
    if not record.correction:
        return record.as_dict()
    return record.as_dict() | {"result": record.corrected_result, "handler_result": record.result}


def _gathered(lines: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in lines:
        chunk += line
        if len(chunk) >= CHUNK_SIZE:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)


def _descriptor(path: Place) -> int | None:
    if numbered := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path)):
        return int(numbered[1])
    return {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}.get(str(path))


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def _destination(path: Place, stdout: int) -> Iterator[IO[bytes]]:
    if (descriptor := _descriptor(path)) is not None:
        # Opening it again by name would truncate a file that the shell is appending to.
        sys.stdout.flush()
        with os.fdopen(os.dup(stdout if descriptor == 1 else descriptor), "wb") as file:
            yield file
    elif not storage.is_url(path) and _is_stream(Path(path)):
        with Path(path).open("wb") as file:
            yield file
    else:
        with storage.replacing(path) as file:
            yield file
