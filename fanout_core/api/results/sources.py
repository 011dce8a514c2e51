"""The document that an item stands for, for a person who checks its answers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from fanout_core.api.backend import Backend
from fanout_core.api.submission import options
from fanout_core.documents.folders import open_document
from fanout_core.files.uploads import local_file
from fanout_core.model.errors import Conflict, NotFound, PermanentError
from fanout_core.model.values import ItemRecord, TaskStatus
from fanout_core.store.task import uploads


@contextmanager
def opened(backend: Backend, status: TaskStatus, record: ItemRecord) -> Iterator[tuple[Path, str]]:
    """A local path and its kind. Whoever made the task, the file must be one that a task sent over HTTP may read.

    What keeps the block from reading the file is a Conflict.
    """
    place = record.data.get("path") if isinstance(record.data, dict) else record.data
    endings = options.find_job(backend.db, backend.catalog, status.job).files or ()
    if not (isinstance(place, str) and place.lower().endswith(tuple(endings))):
        raise NotFound("this item is not a file of a kind that its job takes")
    open_upload = partial(local_file, remote=True, may_read=partial(uploads.may_read, backend.db, int(status.id)))
    with ExitStack() as stack:
        try:
            document = stack.enter_context(open_document(place, open_upload, remote=True))
        except (PermanentError, OSError):  # Their words would tell what else the server has, and where.
            raise NotFound(
                "the server cannot open this document: it shows the task's uploads, and the documents that it "
                "finds under its own FANOUT_DOCUMENTS_ROOT"
            ) from None
        try:
            yield document
        except (PermanentError, ChildProcessError) as error:
            raise Conflict(str(error)) from None
