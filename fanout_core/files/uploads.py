"""Where uploaded files are kept: `<root>/<upload's id>/<file's number><ending>`, with nothing that a sender chose."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fanout_core.files import storage
from fanout_core.model.errors import InvalidInput, PermanentError
from fanout_core.model.paths import home_expanded
from fanout_core.model.settings import Settings, load_settings
from fanout_core.model.values import Item

DEFAULT_ROOT = ".fanout/uploads"  # Beside the embedded database.


def root(settings: Settings) -> str:
    """FANOUT_UPLOADS, as an absolute path or a checked URL."""
    given = settings.uploads or DEFAULT_ROOT
    try:
        return storage.checked_url(given) if storage.is_url(given) else str(home_expanded(given).absolute())
    except InvalidInput as error:
        raise InvalidInput(f"FANOUT_UPLOADS: {error}") from None


def is_uploaded(place: str, settings: Settings | None = None) -> bool:
    """Whether a path or a URL lies in this process's FANOUT_UPLOADS, once links are followed."""
    folder = root(settings or load_settings())
    try:
        return storage.is_inside(place, folder)
    except ValueError:
        return False


@contextmanager
def local_file(item: Item, *, remote: bool, may_read: Callable[[str], bool]) -> Iterator[Path]:
    """See Context.file. `may_read` is given the id of the upload that the file belongs to, if any."""
    place = item.data.get("path") if isinstance(item.data, dict) else None
    if not isinstance(place, str):
        raise PermanentError('the item\'s data must be an object with a "path"')
    if remote and not is_uploaded(place):
        raise PermanentError(f"a task submitted over HTTP reads only under this worker's FANOUT_UPLOADS, not {place}")
    if (upload := _upload_of(place)) and not may_read(upload):
        raise PermanentError(f"{place} is in an upload that no task of this task's group has")
    if storage.size(place) is None:
        raise PermanentError(f"{place} does not exist for this worker")
    with storage.local_copy(place) as path:
        yield path


def _upload_of(place: str) -> str | None:
    if not is_uploaded(place):
        return None
    folder = root(load_settings())
    real = storage.checked_url if storage.is_url(place) else os.path.realpath
    try:
        return str(uuid.UUID(real(place).removeprefix(real(folder)).lstrip("/").partition("/")[0]))
    except ValueError:
        return None


def remove(folder: str, upload_id: str) -> None:
    """Remove an upload's files from the root `folder`, or raise OSError."""
    if not (storage.is_url(folder) or Path(folder).is_dir()):
        # The files may well exist, on a disk that this machine lacks.
        raise OSError(f"there is no folder {folder} here")
    storage.remove(storage.join(folder, upload_id))
