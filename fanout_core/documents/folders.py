"""Find the documents in a folder, and keep every path inside the documents root."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from fanout_core.documents.values import SUFFIXES, kind_of
from fanout_core.files import storage
from fanout_core.files.storage import Place
from fanout_core.files.uploads import is_uploaded
from fanout_core.model.encoding import KEY_LIMIT
from fanout_core.model.errors import FanoutError, InvalidInput, PermanentError
from fanout_core.model.grading import grade
from fanout_core.model.paths import home_expanded
from fanout_core.model.settings import Settings, load_settings
from fanout_core.model.values import Item

# Hidden files, macOS's `._` companions among them, and the lock files of Office.
_SKIPPED_PREFIXES = (".", "~$")
# Made by file systems and archivers, never by the owner of the documents.
_SKIPPED_NAMES = ("lost+found", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini")


@contextmanager
def open_document(
    given: str, open_upload: Callable[[Item], AbstractContextManager[Path]], *, remote: bool
) -> Iterator[tuple[Path, str]]:
    """A local path to read a document at, and its kind. It must be an upload, or lie under the root if there is one."""
    with ExitStack() as stack:
        with _permanently(given):
            settings = load_settings()
            # A relative path starts from the root, so it is never an upload.
            absolute = storage.is_url(given) or Path(given).is_absolute()
            place = locate(
                given, None if absolute and is_uploaded(given, settings) else documents_root(settings, remote=remote)
            )
            if isinstance(place, Path) and not os.access(place, os.R_OK):
                raise PermanentError(f"no permission to read {place}")
            # Opening a pipe or a device could block for ever.
            if isinstance(place, Path) and not place.is_file():
                raise PermanentError(f"{place} is not a regular file")
            if not (kind := kind_of(str(place))):
                raise PermanentError(f"not a document: its name must end in one of {', '.join(SUFFIXES)}")
            # What was uploaded must be this group's, even if it lies under the root.
            uploaded = is_uploaded(str(place), settings)
            path = stack.enter_context(
                open_upload(Item(None, {"path": str(place)})) if uploaded else storage.local_copy(place)
            )
        yield path, kind


def documents_root(settings: Settings, *, remote: bool) -> Place | None:
    """The real folder that reading is confined to, if any. A `remote` task, one sent over HTTP, must have one."""
    given = settings.documents_root
    if given is None:
        if remote:
            raise PermanentError(
                "a task submitted over HTTP reads only under FANOUT_DOCUMENTS_ROOT: set it on the workers"
            )
        return None
    if storage.is_url(given):
        try:
            return storage.checked_url(given)
        except InvalidInput as error:
            raise PermanentError(f"FANOUT_DOCUMENTS_ROOT is not valid: {error}") from None
    root = Path(os.path.realpath(given))
    if not root.is_dir():
        raise PermanentError(f"FANOUT_DOCUMENTS_ROOT is {given}, which is not a folder")
    return root


def check_folder(folder: str) -> str:
    """Return it, or raise ValueError if it is a URL that is of no object store or holds a password."""
    if storage.is_url(folder):
        storage.checked_url(folder)
    return folder


def locate(given: str, root: Place | None) -> Place:
    """The full form of a URL, or of a path that exists. It lies under `root`, if any, once links are followed."""
    if not (storage.is_url(given) or (root and storage.is_url(root))):
        return _locate_on_disk(given, Path(root) if root else None)
    with _permanently(given):
        if not storage.is_url(given) and not given.startswith("/"):
            given = storage.join(str(root), "" if given == "." else given.removeprefix("./"))
        url = storage.checked_url(given) if storage.is_url(given) else given
        if root and not storage.is_inside(url, root):
            raise PermanentError(f"{url} leads outside FANOUT_DOCUMENTS_ROOT")
        return url


def list_folder(folder: str, *, remote: bool) -> Iterator[tuple[str, Place, bool]]:
    """Stream the key and the place of each file, and whether it is a document. Hidden files are passed over.

    `remote` says whether the task came through the HTTP API.
    """
    root = documents_root(load_settings(), remote=remote)
    top = locate(folder, root)
    if isinstance(top, Path):
        yield from _list_disk(top.resolve(), Path(root) if root else None)
        return
    with _permanently(top):
        entries = storage.walk(top)
    if not entries:
        raise PermanentError(f"there are no files under {top}")
    for entry in entries:
        if not any(map(_is_clutter, entry.name.split("/"))):
            yield entry.name, storage.join(top, entry.name), bool(kind_of(entry.name))


@contextmanager
def _permanently(place: str) -> Iterator[None]:
    """No retry would cure these. A store that cannot be reached raises another OSError, which is retried."""
    try:
        yield
    except FanoutError as error:
        raise PermanentError(str(error)) from None
    except FileNotFoundError:
        raise PermanentError(f"{place} does not exist") from None
    except PermissionError as error:
        if (found := grade(error)).status and found.kind != "permanent":  # Such as credentials that have expired.
            raise
        raise PermanentError(f"no permission to read {place}: {error}") from None
    except ValueError:
        raise PermanentError(f"{place!r} is not a possible path") from None


def _locate_on_disk(given: str, root: Path | None) -> Path:
    path = root / given if root else home_expanded(given).absolute()
    try:
        # Checked before existence, so that the error tells nothing of what is outside the root.
        _require_inside(Path(os.path.realpath(path)), root, given)
        # And again strictly: the lenient form stops following links when it meets a loop.
        _require_inside(Path(os.path.realpath(path, strict=True)), root, given)
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise PermanentError(f"{path} does not exist") from None
    except OSError as error:
        raise PermanentError(f"cannot reach {path}: {error.strerror}") from None
    except ValueError:
        raise PermanentError(f"{given!r} is not a possible path") from None
    return path


def _list_disk(top: Path, root: Path | None) -> Iterator[tuple[str, Path, bool]]:
    """A folder's files by name, then its subfolders, and linked folders last.

    Each folder is listed once, however many links lead to it. A subfolder that cannot be listed, or lies outside
    `root`, is given as if it were a document: it then fails as one item, in plain sight, and the rest go on.
    """
    waiting = deque([top])
    # With the folders above counted as seen, a link that points upwards cannot pull in the neighbours.
    seen = {str(parent) for parent in top.parents}
    while waiting:
        current = waiting.popleft()
        real = current.resolve()
        if str(real) in seen:
            continue
        seen.add(str(real))
        try:
            _require_inside(real, root, str(current))
            files, subfolders, links = _scan(current)
        except (PermanentError, PermissionError, NotADirectoryError) as error:
            if current == top:
                raise PermanentError(f"cannot list the folder {top}: {getattr(error, 'strerror', error)}") from None
            yield _key(current.relative_to(top)), current, True
            continue
        for name in files:
            path = current / name
            yield _key(path.relative_to(top)), path, bool(kind_of(name))
        waiting.extendleft(current / name for name in reversed(subfolders))
        waiting.extend(current / name for name in links)


def _require_inside(real: Path, root: Path | None, given: str) -> None:
    if root and not real.is_relative_to(root):
        raise PermanentError(f"{given} leads outside FANOUT_DOCUMENTS_ROOT")


def _scan(folder: Path) -> tuple[list[str], list[str], list[str]]:
    """The sorted names of a folder's files, its subfolders and its links to folders."""
    files, subfolders, links = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_clutter(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                subfolders.append(entry.name)
            # Unlike the methods of Path and DirEntry, this raises for no kind of broken link.
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112
                links.append(entry.name)
            else:
                files.append(entry.name)
    return sorted(files), sorted(subfolders), sorted(links)


def _is_clutter(name: str) -> bool:
    return name.startswith(_SKIPPED_PREFIXES) or name in _SKIPPED_NAMES


def _key(relative: Path) -> str:
    """The path itself where a key can hold it; else as much as can be shown, and a hash that keeps it unique."""
    raw = os.fsencode(relative.as_posix())
    shown = raw.decode(errors="replace")
    if shown.encode() == raw and len(raw) <= KEY_LIMIT:
        return shown
    mark = "#" + hashlib.sha256(raw).hexdigest()[:16]
    return shown.encode()[len(mark) - KEY_LIMIT :].decode(errors="ignore") + mark
