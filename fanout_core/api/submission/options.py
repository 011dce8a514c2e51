"""What a submission and a rerun both check: the job, the options, and the params of a key that is taken."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from fanout_core.model import money, typed
from fanout_core.model.catalog import Catalog, JobInfo
from fanout_core.model.encoding import check_key, loads
from fanout_core.model.errors import Conflict, InvalidInput, UnknownJob
from fanout_core.model.parsing import MAX_INTEGER, check_economy, check_group, check_integer, parse_max_failed
from fanout_core.store.connection.caller_transaction import CallerTransaction
from fanout_core.store.connection.database import Database
from fanout_core.store.migration import schema
from fanout_core.store.operation import workers
from fanout_core.store.task import tasks
from fanout_core.telemetry import traces


@dataclass(frozen=True)
class Options:
    """What `submit` takes beside its items, as the user gave it. `remote` marks a task from the HTTP API."""

    params: Mapping[str, Any] | BaseModel | None = None
    key: str | None = None
    priority: int = 0
    max_failed: int | str | None = None
    group: str | None = None
    budget: Mapping[str, Any] | None = None
    sample: int | None = None
    economy: bool | float = False
    remote: bool = False
    refresh: Sequence[str] = ()
    scheduled: bool = False
    script_only: bool = False

    def new_task(self, job: JobInfo, catalog: Catalog) -> tasks.NewTask:
        """Check the options, for a task whose total is not known yet."""
        priority = check_integer(self.priority, "priority", -MAX_INTEGER)
        if self.key is not None and not check_key(self.key):
            raise InvalidInput("a task's key cannot be empty", "key")
        budget = {} if self.budget is None else money.check_amounts(self.budget, "budget")
        more = {
            "group": None if self.group is None else check_group(self.group),
            "budget": money.as_text(budget) or None,
            "sample": None if self.sample is None else check_integer(self.sample, "sample", 1),
            "economy": str(seconds) if (seconds := check_economy(self.economy)) else None,
            "refresh": list(self.refresh) or None,
            "scheduled": self.scheduled or None,
            "script_only": self.script_only or None,
            "has_on_item": job.has_on_item or None,
            "has_on_pause": job.has_on_pause or None,
            "trace": traces.current(),
        }
        model = catalog.params_models.get(job.name)
        params = typed.encode_params(self.params, model, job.params_schema, remote=self.remote)
        count, percent = parse_max_failed(self.max_failed)
        return tasks.NewTask(
            job.name,
            job.queue,
            self.key,
            priority,
            params,
            self.remote,
            count,
            percent,
            job.has_finish,
            None,
            json.dumps(more),
        )


def find_job(db: Database | CallerTransaction, catalog: Catalog, name: str) -> JobInfo:
    """A job that this app or any worker has declared."""
    if name in catalog.jobs:
        return catalog.jobs[name]
    stored = workers.known_jobs(schema.checked(db))
    if name not in stored:
        raise UnknownJob(unknown_job(name, [*catalog.jobs, *stored]))
    return stored[name]


def unknown_job(name: str, known: Iterable[str]) -> str:
    return f"unknown job {name!r}; known jobs: {', '.join(sorted(set(known))) or 'none'}"


def check_first_params(new: tasks.NewTask, first_id: int, first_params: str, catalog: Catalog) -> None:
    """Raise Conflict unless the task that has the key has the same params, as the job's model reads them today."""
    spellings = [first_params]
    if model := catalog.params_models.get(new.job):
        with suppress(InvalidInput):
            spellings.append(typed.encode_params(typed.load_params(first_params, model, remote=new.remote)))
    if not any(same_params(each, new.params) for each in spellings):
        raise Conflict(f"the key {new.key!r} belongs to task {first_id} of {new.job!r}, which has other params")


def same_params(one: str, other: str) -> bool:
    return json.dumps(loads(one), sort_keys=True) == json.dumps(loads(other), sort_keys=True)
