"""Submitting an item's subtask, with the checks of any other submission."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fanout_core.api.backend import Backend
from fanout_core.api.job import Job
from fanout_core.api.results.parts import guarded
from fanout_core.api.submission.options import Options, find_job
from fanout_core.api.submission.resubmitting import is_same_work
from fanout_core.api.task import Task
from fanout_core.api.watching.polling import Watch
from fanout_core.model.catalog import Catalog, JobInfo
from fanout_core.model.errors import InvalidInput, Misuse, UnknownJob
from fanout_core.model.parsing import check_name
from fanout_core.model.states import ItemState
from fanout_core.model.values import ItemRecord, TaskStatus
from fanout_core.runtime.run.run import Run
from fanout_core.store.connection.database import patiently
from fanout_core.store.run.steps import KEY_MARK
from fanout_core.store.task import subtasks
from fanout_core.store.task.spooling import spooled
from fanout_core.store.task.tasks import NewTask
from fanout_core.telemetry import traces


class Subtask(Task):
    """What `ctx.map` returns."""

    _checked = False

    def _status(self) -> TaskStatus:
        self._checked = True
        return super()._status()

    def _watch_items(self, state: ItemState | str | None, follow: bool) -> Watch[ItemRecord]:
        records = super()._watch_items(state, follow)
        return records if self._checked or state is not None else guarded(records, super()._status)


def new_subtask(
    run: Run, job: JobInfo, catalog: Catalog, items: Iterable[Any] | None, params: Any, *, declared: bool
) -> NewTask:
    """Check what `ctx.map` was given, but for the items themselves. `declared` says that this app has the job."""
    if items is None and not job.has_items:
        raise InvalidInput(f"the job {job.name!r} has no `items` function, so it must be given its items")
    return Options(params, remote=run.task.remote, script_only=declared).new_task(job, catalog)


class AppTasks:
    """What `ctx.map` and `on_finish` use in a worker."""

    def __init__(self, backend: Backend, jobs: Mapping[str, Job[Any]]) -> None:
        self._backend = backend
        self._catalog = backend.catalog
        self.jobs = jobs

    def get(self, number: int) -> Task:
        return Task(self._backend, number)

    def submit(
        self, run: Run, step: str, job: object, items: Iterable[Any] | None, params: Any, earlier: int | None
    ) -> int:
        """Returns the `earlier` subtask if that is the same work. Otherwise a new one takes its place."""
        db, claim = run.session.db, run.claim
        assert claim.position is not None
        try:
            name = job.name if isinstance(job, Job) else check_name(job, "job")
            info = patiently(lambda: find_job(db, self._catalog, name))
            with traces.submission(name) as span:
                new = new_subtask(run, info, self._catalog, items, params, declared=name in self.jobs)
                options = json.dumps(
                    json.loads(new.options)
                    | {"parent": run.task.id, "position": claim.position, "map": step.partition(KEY_MARK)[0]}
                )
                with spooled(() if items is None else items) as spool:
                    new = replace(new, total=None if items is None else spool.total, options=options)
                    parent = subtasks.Parent(run.task.id, claim.position, claim.token, step)
                    if earlier is not None:
                        given = None if items is None else spool
                        if patiently(lambda: is_same_work(db, self._catalog, earlier, new, given)):
                            return earlier
                        patiently(lambda: subtasks.detach(db, parent, earlier))
                    subtask = patiently(lambda: subtasks.create(db, parent, new, spool))
                span.set("task_id", str(subtask))
            return subtask
        except (InvalidInput, UnknownJob) as error:
            raise Misuse(f"ctx.map: {error}") from None

    def predates_retry(self, run: Run, subtask: int) -> bool:
        return patiently(lambda: subtasks.predates_retry(run.session.db, subtask))

    def ended(self, run: Run, subtask: int) -> Task | None:
        ended = patiently(lambda: subtasks.has_ended(run.session.db, subtask))
        if ended is None:
            raise Misuse(f"its subtask {subtask} is gone from the database; redo the item with that name in `refresh`")
        return Subtask(self._backend, subtask) if ended else None
