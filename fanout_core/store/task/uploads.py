"""Uploads, their files, and the tasks that use them."""

import json
from typing import NamedTuple

from fanout_core.model.errors import Conflict, NotFound
from fanout_core.model.uploads import ABANDONED_AFTER, File
from fanout_core.store.connection import arrays
from fanout_core.store.connection.database import Database, Executor


class Upload(NamedTuple):
    id: str
    job: str
    root: str


def create(db: Database, job: str, root: str, files: list[File]) -> Upload:
    [(upload_id,)] = db.write(
        """WITH made AS (INSERT INTO fanout.upload (job, root) VALUES (%(job)s, %(root)s) RETURNING id), listed AS (
               INSERT INTO fanout.upload_file SELECT id, f.* FROM made,
                   json_to_recordset(%(files)s) f(number integer, name text, size bigint, ending text, state text))
           SELECT id::text FROM made""",
        {"job": job, "root": root, "files": json.dumps([file._asdict() for file in files])},
    )
    return Upload(upload_id, job, root)


def find(db: Executor, upload_id: str) -> Upload:
    rows = db.rows(
        "SELECT id::text, job, root FROM fanout.upload WHERE id = %(id)s AND state <> 'removed'", {"id": upload_id}
    )
    if not rows:
        raise _gone(upload_id)
    return Upload(*rows[0])


def touch(db: Database, upload_id: str) -> Upload:
    """As `find`, and put off the time at which it counts as abandoned."""
    db.write("UPDATE fanout.upload SET touched_at = clock_timestamp() WHERE id = %(id)s", {"id": upload_id})
    return find(db, upload_id)


def files(db: Executor, upload_id: str, number: int | None = None) -> list[File]:
    """All its files in order, or the one with that number."""
    rows = db.rows(
        """SELECT number, name, size, ending, state FROM fanout.upload_file
           WHERE upload_id = %(id)s AND (number = %(number)s OR %(number)s IS NULL) ORDER BY number""",
        {"id": upload_id, "number": number},
    )
    return [File(*row) for row in rows]


def mark_received(db: Database, upload_id: str, number: int, digest: str) -> None:
    db.write(
        """UPDATE fanout.upload_file SET state = 'received', digest = %(digest)s
           WHERE upload_id = %(id)s AND number = %(number)s""",
        {"id": upload_id, "number": number, "digest": digest},
    )


def digests(db: Executor, upload_id: str) -> dict[int, str | None]:
    """The SHA-256 of each file, by number."""
    rows = db.rows("SELECT number, digest FROM fanout.upload_file WHERE upload_id = %(id)s", {"id": upload_id})
    return {row[0]: row[1] for row in rows}


def take(session: Executor, task_id: int, upload_id: str) -> None:
    """`use` for a task that names the upload. An upload belongs to the group of its first task."""
    # It locks the upload, so of two groups that ask at once the second sees the first.
    use(session, task_id, upload_id)
    if _groups_of(session, task_id, upload_id, besides=True) == {False}:
        raise Conflict(f"the upload {upload_id} belongs to another group; send the files again")


def may_read(db: Executor, task_id: int, upload_id: str) -> bool:
    """Whether a task of this task's group uses the upload. Tasks with no group count as one group."""
    return True in _groups_of(db, task_id, upload_id, besides=False)


def use(session: Executor, task_id: int, upload_id: str) -> None:
    """Keep the upload for as long as the task exists."""
    if not session.rows("SELECT fanout.use_upload(%(task)s, %(id)s)", {"task": task_id, "id": upload_id})[0][0]:
        raise _gone(upload_id)


def of_task(db: Executor, task_id: int) -> list[Upload]:
    rows = db.rows(
        """SELECT id::text, job, root FROM fanout.upload_use JOIN fanout.upload ON id = upload_id
           WHERE task_id = %(task)s ORDER BY id""",
        {"task": task_id},
    )
    return [Upload(*row) for row in rows]


def skipped(db: Executor, task_id: int) -> list[str]:
    """The names of the task's uploaded files that are of no kind that its job takes."""
    rows = db.rows(
        """SELECT DISTINCT name FROM fanout.upload_use JOIN fanout.upload_file USING (upload_id)
           WHERE task_id = %(task)s AND state = 'kind' ORDER BY name""",
        {"task": task_id},
    )
    return [name for (name,) in rows]


def give_up(db: Database, only: list[Upload] | None) -> list[Upload]:
    """The uploads, among these or all, that nothing needs any more. From now on no task can use them."""
    rows = db.write(
        "SELECT id::text, job, root FROM fanout.give_up_uploads(%(only)s, %(patience)s)",
        {"only": None if only is None else arrays.texts([each.id for each in only]), "patience": ABANDONED_AFTER},
    )
    return [Upload(*row) for row in rows]


def forget(db: Database, upload_id: str) -> None:
    db.write("DELETE FROM fanout.upload WHERE id = %(id)s", {"id": upload_id})


def _groups_of(db: Executor, task_id: int, upload_id: str, *, besides: bool) -> set[bool]:
    """For the tasks that use the upload, perhaps `besides` this one: whether each is in this task's group."""
    rows = db.rows(
        """SELECT DISTINCT other.group_name IS NOT DISTINCT FROM own.group_name
           FROM fanout.upload_use u JOIN fanout.task other ON other.id = u.task_id, fanout.task own
           WHERE u.upload_id = %(id)s AND own.id = %(task)s AND NOT (%(besides)s AND other.id = own.id)""",
        {"task": task_id, "id": upload_id, "besides": besides},
    )
    return {same for (same,) in rows}


def _gone(upload_id: str) -> NotFound:
    return NotFound(f"no upload has the id {upload_id}; it may have been deleted, so send the files again")
