"""The app: where tasks are submitted and found. What it declares is in declarations.py."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from fanout_core.api.backend import Backend
from fanout_core.api.declarations import Declarations
from fanout_core.api.submission import submitting
from fanout_core.api.submission.options import Options
from fanout_core.api.task import Task, numbers_of
from fanout_core.api.watching.polling import blocking, endings
from fanout_core.model.errors import no_such_task
from fanout_core.model.frames import Items, keyed
from fanout_core.model.parsing import check_integer, parse_task_id
from fanout_core.model.states import TaskState, parse_state
from fanout_core.model.values import TaskStatus
from fanout_core.store.connection.caller_transaction import CallerConnection
from fanout_core.store.migration import schema
from fanout_core.store.task import schedules, tasks
from fanout_core.store.task.schedules import ScheduleStatus
from fanout_core.store.task.tasks import TaskFilter

if TYPE_CHECKING:
    from fanout_core.api.aio import AsyncFanout

_PAGE = 100


class Fanout(Declarations):
    """An app. It reads its settings and connects only when it is first used.

    `database_url` defaults to FANOUT_DATABASE_URL, and then to the embedded database in the current folder, if there
    is one. Behind a pooler, `listen_url` (or FANOUT_LISTEN_URL) names the database directly, for prompt wake-ups.
    """

    def __init__(self, database_url: str | None = None, *, listen_url: str | None = None) -> None:
        super().__init__(Backend(database_url, listen_url))

    @property
    def aio(self) -> "AsyncFanout":
        """The same names for asyncio."""
        from fanout_core.api.aio import AsyncFanout

        return AsyncFanout(self)

    def schedules(self) -> list[ScheduleStatus]:
        """The schedules that workers have declared, with their next and last runs."""
        return schedules.statuses(self.backend.db)

    def submit(
        self,
        job_name: str,
        items: Items | None = None,
        *,
        key_column: str | None = None,
        params: Mapping[str, Any] | BaseModel | None = None,
        key: str | None = None,
        priority: int = 0,
        max_failed: int | str | None = None,
        group: str | None = None,
        budget: Mapping[str, Any] | None = None,
        sample: int | None = None,
        economy: bool | float = False,
        connection: "CallerConnection | None" = None,
    ) -> Task:
        """Job.submit by name, for a job that this app or any worker has declared."""
        options = Options(params, key, priority, max_failed, group, budget, sample, economy)
        return submitting.submit(self.backend, job_name, keyed(items, key_column), options, connection)

    def task(self, id: str) -> Task:
        """Look up a task, or raise NotFound."""
        number = parse_task_id(str(id))
        if number is None or tasks.status(self.backend.db, number) is None:
            raise no_such_task(id)
        return Task(self.backend, number)

    def tasks(
        self,
        *,
        job: str | None = None,
        state: TaskState | str | None = None,
        key: str | None = None,
        group: str | None = None,
        has_failures: bool | None = None,
        parent: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Task]:
        """Stream the tasks that match every filter given, newest first. Subtasks come only with their `parent`'s id.

        A task has failures if it failed, or any of its items or its `on_finish` did. So a completed one may have some.
        """
        state = None if state is None else parse_state(TaskState, state)
        wanted = TaskFilter(job, state, key, group, has_failures, None if parent is None else int(self.task(parent).id))
        found = self._stream_tasks(wanted)
        return islice(found, None if limit is None else check_integer(limit, "limit", 0))

    def wait(self, tasks: Iterable[Task], timeout: float | None = None) -> list[TaskStatus]:
        """Task.wait for many tasks, with one `timeout` for them all. Returns their statuses in the same order."""
        return list(blocking(self.backend, endings(self.backend, numbers_of(self.backend, tasks), timeout)))

    def migrate(self) -> None:
        """Create or upgrade the schema `fanout`. It is safe to call again, and from several pods at once."""
        schema.migrate(self.backend.unchecked)

    def close(self) -> None:
        """Close the app's connections. Using it again opens new ones."""
        self.backend.close()

    def _stream_tasks(self, wanted: TaskFilter) -> Iterator[Task]:
        before = None
        while page := tasks.page(self.backend.db, wanted, before=before, limit=_PAGE):
            yield from (Task(self.backend, int(status.id)) for status in page)
            before = int(page[-1].id)
