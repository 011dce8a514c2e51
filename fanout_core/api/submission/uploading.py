"""An upload's life: its files are listed, then sent one by one, then become items, and go with their last task."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fanout_core.api.backend import Backend
from fanout_core.api.submission import options
from fanout_core.files import storage
from fanout_core.files import uploads as places
from fanout_core.model.errors import Conflict, FanoutError, InvalidInput, NotFound
from fanout_core.model.uploads import File, plan
from fanout_core.model.values import Item
from fanout_core.store.connection.database import Database
from fanout_core.store.task import editing, uploads
from fanout_core.store.task.uploads import Upload


def enabled(backend: Backend) -> bool:
    """The default folder serves only with the embedded database, whose workers run in the same folder."""
    return backend.settings.uploads is not None or backend.is_embedded


def begin(backend: Backend, job_name: str, listed: Iterable[tuple[str, int]]) -> Upload:
    """Check the names and sizes, before any file is sent."""
    job = options.find_job(backend.db, backend.catalog, job_name)
    if not job.files:
        raise InvalidInput(f"the job {job.name!r} takes no uploaded files: it is declared without `files`", "job")
    if not enabled(backend):
        raise Conflict("uploads are off: set FANOUT_UPLOADS to a folder or an object-store URL that all pods reach")
    files, root = plan(listed, job.files, backend.settings), places.root(backend.settings)
    with _storing():
        storage.make_folder(root)
    return uploads.create(backend.db, job.name, root, files)


def receive(db: Database, upload_id: str, number: int, chunks: Iterable[bytes]) -> None:
    """Store one file, whole or not at all. One that has arrived before stays as it is, since tasks may be using it."""
    upload = uploads.touch(db, upload_id)
    file = next((each for each in uploads.files(db, upload.id, number) if each.ending), None)
    if file is None:
        raise NotFound(f"the upload {upload.id} takes no file with the number {number}")
    if file.state == "received":
        for _ in _of_listed_size(file, chunks):
            pass
        return
    digest = hashlib.sha256()
    with _storing():
        storage.make_folder(storage.join(upload.root, upload.id))
        with storage.replacing(_place(upload, file)) as target:
            for chunk in _of_listed_size(file, chunks):
                target.write(chunk)
                digest.update(chunk)
    uploads.mark_received(db, upload.id, number, digest.hexdigest())


def items(db: Database, upload_id: str, job_name: str) -> list[Item]:
    """An item for each file, by name. Raises Conflict while any is missing."""
    upload = uploads.touch(db, upload_id)
    if upload.job != job_name:
        raise InvalidInput(f"the upload is for the job {upload.job!r}, not {job_name!r}", "upload")
    files = sorted((file for file in uploads.files(db, upload.id) if file.ending), key=lambda file: file.name)
    if missing := [file.name for file in files if file.state == "missing"]:
        raise Conflict(f"the upload lacks {len(missing):,} of its {len(files):,} files, such as {missing[0]!r:.200}")
    return [Item(file.name, {"path": _place(upload, file), "size": file.size}) for file in files]


def namesakes(db: Database, task_id: int, given: list[Item]) -> dict[str, str]:
    """For a file that comes with no folder and is no key of the task, the one key that ends in its name."""
    names = {item.key for item in given}
    earlier = {file.name for upload in uploads.of_task(db, task_id) for file in uploads.files(db, upload.id)}
    alike = defaultdict(list)
    for key in editing.positions(db, task_id, [name for name in earlier if name.rpartition("/")[2] in names]):
        alike[key.rpartition("/")[2]].append(key)
    return {name: keys[0] for name, keys in alike.items() if len(keys) == 1 and keys[0] not in names}


def as_known_to(db: Database, task_id: int, upload_id: str, *, by_name: bool = False) -> list[Item]:
    """An upload's items, with the task's own data for each file that it has with the same name and content.

    With `by_name`, files take the keys of their namesakes.
    """
    new = uploads.find(db, upload_id)
    given = items(db, upload_id, new.job)
    keys = namesakes(db, task_id, given) if by_name else {}
    given = [Item(keys.get(item.key, item.key), item.data) for item in given]
    stored: dict[str, tuple[Upload, File, str | None]] = {}
    for upload in {new, *uploads.of_task(db, task_id)}:
        digests = uploads.digests(db, upload.id)
        stored |= {_place(upload, file): (upload, file, digests[file.number]) for file in uploads.files(db, upload.id)}
    known = editing.data_of(db, task_id, [item.key for item in given])

    def same(item: Item) -> bool:
        data = known.get(item.key)
        if not (isinstance(data, dict) and str(data.get("path")) in stored and data.get("size") == item.data["size"]):
            return False
        return _digest(db, *stored[data["path"]]) == _digest(db, *stored[item.data["path"]])

    return [Item(item.key, known[item.key]) if same(item) else item for item in given]


def remove_unused(db: Database, only: list[Upload] | None = None) -> Iterator[str | None]:
    """Remove the uploads that nothing needs. Yields None for each, or why it is left to a later sweep."""
    for upload in uploads.give_up(db, only):
        try:
            places.remove(upload.root, upload.id)
        except (OSError, FanoutError) as error:
            yield str(error)
        else:
            uploads.forget(db, upload.id)
            yield None


def _place(upload: Upload, file: File) -> str:
    return storage.join(upload.root, f"{upload.id}/{file.number}{file.ending}")


def _digest(db: Database, upload: Upload, file: File, digest: str | None) -> str | None:
    """Version 0.2.0 recorded none, so such a file is read. None if it is gone."""
    if digest is None and storage.size(place := _place(upload, file)) is not None:
        with storage.local_copy(place) as path, path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        uploads.mark_received(db, upload.id, file.number, digest)
    return digest


def _of_listed_size(file: File, chunks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > file.size:
            break
        yield chunk
    if size != file.size:
        sent = "more" if size > file.size else f"{size:,}"
        raise InvalidInput(f"{file.name!r:.200} was listed with {file.size:,} bytes, but {sent} came", "body")


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FanoutError(f"cannot write to FANOUT_UPLOADS: {error.strerror or error}") from None
