"""Files on a disk or in an object store, behind the same few functions.

A place is a local path, or a URL such as `s3://bucket/folder/name`. What follows the bucket is the object's name as it
is: nothing in it is decoded or expanded. URLs go through fsspec, which finds its credentials in the environment.
Whatever goes wrong in a store is raised as an OSError, as it would be on a disk.
"""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fanout_core.model.errors import FanoutError, InvalidInput

Place = str | Path

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
# What to install for each kind of store. fsspec's other protocols reach web servers, archives and the local disk.
_PACKAGES = {"s3": "'fanout-core[s3]'", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
# Bytes that an open object holds in memory. S3 takes 10,000 such parts.
_BLOCK_SIZE = 8 * 1024 * 1024


@dataclass(frozen=True)
class Entry:
    """A file that `walk` found. `name` is its path below the folder, with `/` between the parts."""

    name: str
    size: int


def is_url(place: Place) -> bool:
    return isinstance(place, str) and _URL.match(place) is not None


def checked_url(url: str) -> str:
    """The URL with no `/` at its end, or InvalidInput. It has no `..`, so its start says which folder it is in."""
    scheme, bucket, name = _split(url)
    return f"{scheme}://{bucket}/{name}".rstrip("/")


def join(folder: Place, name: str) -> str:
    """The place of `name` in `folder`. It does not check the name: `is_inside` does."""
    return f"{str(folder).rstrip('/')}/{name}"


def is_inside(place: Place, folder: Place) -> bool:
    """Whether `place` is `folder` or lies below it, once links are followed."""
    if is_url(place) != is_url(folder):
        return False
    if is_url(place):
        return f"{checked_url(str(place))}/".startswith(f"{checked_url(str(folder))}/")
    return Path(os.path.realpath(place)).is_relative_to(os.path.realpath(folder))


def size(place: Place) -> int | None:
    """The bytes in a file, or None if no file is there."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_url(place):
            return Path(place).stat().st_size if Path(place).is_file() else None
        with _store(place) as (store, path):
            found = store.info(path)
        return int(found["size"]) if found["type"] == "file" else None
    return None


def walk(folder: Place) -> list[Entry]:
    """Every file below a folder, by name. A folder that does not exist has none."""
    if not is_url(folder):
        paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
        sizes = {path.relative_to(folder).as_posix(): size(path) for path in paths}
    else:
        with _store(folder) as (store, top):
            found = store.find(top, detail=True)
        # A name that ends in `/` is how a store's console shows an empty folder.
        below = [path for path in found if path.startswith(f"{top}/") and not path.endswith("/")]
        sizes = {path[len(top) + 1 :]: found[path]["size"] for path in below}
    return [Entry(name, count) for name, count in sorted(sizes.items()) if count is not None]


@contextmanager
def local_copy(place: Place) -> Iterator[Path]:
    """A path to read the file at: its own, or that of a download which is removed afterwards."""
    if not is_url(place):
        yield Path(place)
        return
    with tempfile.NamedTemporaryFile(prefix="fanout-") as copy:
        with _store(place) as (store, path), store.open(path, "rb", block_size=_BLOCK_SIZE, cache_type="none") as file:
            shutil.copyfileobj(file, copy, _BLOCK_SIZE)
        copy.flush()
        yield Path(copy.name)


@contextmanager
def replacing(place: Place) -> Iterator[IO[bytes]]:
    """A file to write, which takes its place whole when the block ends, or not at all. A local folder must exist."""
    if is_url(place):
        # Only the last step speaks to the store, so an error of the caller's own is never taken for one of its.
        with tempfile.TemporaryFile() as draft:
            yield draft
            draft.seek(0)
            _upload(draft, place)
        return
    target = Path(os.path.realpath(place))
    beside = target.with_name(f".fanout-{secrets.token_hex(8)}.part")
    try:
        with beside.open("xb") as file:
            with suppress(FileNotFoundError, PermissionError):  # A new file, or a disk that keeps no modes.
                shutil.copymode(target, beside)
            yield file
            file.flush()
            os.fsync(file.fileno())
        beside.replace(target)
    finally:
        beside.unlink(missing_ok=True)


def make_folder(folder: Place) -> None:
    """Make a local folder and those above it. A store has no folders to make."""
    if not is_url(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)


def remove(place: Place) -> None:
    """Remove a file, or a folder with all that is in it. It need not exist."""
    if is_url(place):
        files = [join(place, entry.name) for entry in walk(place)] or [str(place)]
        for file in files:
            with suppress(FileNotFoundError), _store(file) as (store, path):
                store.rm_file(path)  # `rm` would take `*` and `[` in a name for patterns.
    elif Path(place).is_dir() and not Path(place).is_symlink():
        shutil.rmtree(place)
    else:
        Path(place).unlink(missing_ok=True)


def _upload(source: IO[bytes], url: Place) -> None:
    with _store(url) as (store, path):
        file = store.open(path, "wb", block_size=_BLOCK_SIZE)
        try:
            shutil.copyfileobj(source, file, _BLOCK_SIZE)
            file.close()
        except BaseException:
            file.closed = True  # Or closing it, as the garbage collector does, would store the part that was written.
            with suppress(Exception):
                file.discard()
            raise


def _split(url: str) -> tuple[str, str, str]:
    """The scheme, the bucket and the object's name."""
    if not (found := _URL.match(url)):
        raise InvalidInput(f"{url!r:.200} is not a URL such as s3://bucket/folder")
    scheme, bucket, name = found[1].lower(), found[2], found[3][1:].rstrip("/")
    # These two do not repeat the URL, which may hold a password.
    if scheme not in _PACKAGES:
        raise InvalidInput(f"a URL must start with one of {', '.join(f'{each}://' for each in _PACKAGES)}")
    if not re.fullmatch(r"[\w.@-]+", bucket):
        raise InvalidInput(f"{scheme}:// must be followed by a bucket's name; credentials belong in the environment")
    if name and {"", ".", ".."}.intersection(name.split("/")):
        raise InvalidInput(f"{url!r:.200} has a part that is empty, `.` or `..`")
    return scheme, bucket, name


@contextmanager
def _store(url: Place) -> Iterator[tuple[Any, str]]:
    """fsspec's file system for a URL, and the path in it."""
    scheme, bucket, name = _split(str(url))
    try:
        from fsspec.core import url_to_fs

        # Other pods write too, so nothing is remembered. The name is kept from fsspec, which gives `::` a meaning.
        store, top = url_to_fs(f"{scheme}://{bucket}", use_listings_cache=False)
    except ImportError:
        raise FanoutError(f"{scheme}:// URLs need another package: pip install {_PACKAGES[scheme]}") from None
    try:
        yield store, f"{top}/{name}".rstrip("/")
    except OSError:
        raise
    except Exception as error:
        # Each client has classes of its own, as for missing credentials or a refused connection.
        raise OSError(str(error)) from error
