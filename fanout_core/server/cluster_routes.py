"""Jobs, queues, limits, workers, schedules and the cache."""

import inspect
import json
from dataclasses import asdict

from fastapi import APIRouter

from fanout_core.api import operating
from fanout_core.server import models
from fanout_core.server.answers import problems
from fanout_core.server.services import Shared
from fanout_core.store.operation import overview, workers
from fanout_core.store.task.schedules import ScheduleStatus

router = APIRouter(tags=["cluster"])


@router.get("/jobs")
def list_jobs(shared: Shared) -> list[models.Job]:
    """The jobs that can be submitted: the server's own, and any that a worker has declared."""
    app = shared.app
    stored = workers.known_jobs(app.backend.db)
    known = stored | app.catalog.described_jobs()
    texts = {name: inspect.cleandoc(job.__doc__) for name, job in app.jobs.items() if job.__doc__}
    lacking = workers.unavailable(app.backend.db)
    more = {
        name: {
            "params_schema": json.loads(job.params_schema or "null"),
            "unavailable": lacking.get(name, {}),
            "economy": job.economy or stored.get(name, job).economy,  # Only workers need a provider's settings.
        }
        for name, job in known.items()
    }
    return [models.Job(**asdict(known[name]) | more[name], description=texts.get(name)) for name in sorted(known)]


@router.post("/cache/clear")
def clear_cache(shared: Shared, job: str | None = None, step: str | None = None) -> models.Cleared:
    """Forget the cached values of one job, of the steps with one name, or all."""
    return models.Cleared(cleared=operating.clear_cache(shared.app, job, step))


@router.get("/queues")
def list_queues(shared: Shared) -> list[overview.QueueStatus]:
    """Each queue's use against its cap, and its backlog."""
    return overview.queues(shared.app.backend.db)


@router.patch("/queues/{name}", responses=problems(400, 404, 413))
def set_queue(shared: Shared, name: str, change: models.QueueChange) -> overview.QueueStatus:
    """Set the operator's cap. It outranks the code's, takes effect live and survives restarts."""
    operating.set_queue(shared.app, name, change.concurrency)
    return next(queue for queue in list_queues(shared) if queue.name == name)


@router.post("/queues/{name}/reset", responses=problems(404))
def reset_queue(shared: Shared, name: str) -> overview.QueueStatus:
    """Drop the operator's cap."""
    operating.reset_queue(shared.app, name)
    return next(queue for queue in list_queues(shared) if queue.name == name)


@router.get("/limits")
def list_limits(shared: Shared) -> list[overview.LimitStatus]:
    """Each limit's use against its concurrency and its rate, and what holds or slows it."""
    return overview.limits(shared.app.backend.db)


@router.patch("/limits/{name}", responses=problems(400, 404, 413))
def set_limit(shared: Shared, name: str, change: models.LimitChange) -> overview.LimitStatus:
    """Set the operator's concurrency, rate or both."""
    operating.set_limit(shared.app, name, **change.model_dump(exclude_unset=True))
    return next(limit for limit in list_limits(shared) if limit.name == name)


@router.post("/limits/{name}/reset", responses=problems(404))
def reset_limit(shared: Shared, name: str) -> overview.LimitStatus:
    """Drop the operator's values."""
    operating.reset_limit(shared.app, name)
    return next(limit for limit in list_limits(shared) if limit.name == name)


@router.post("/limits/{name}/reopen", responses=problems(404))
def reopen_limit(shared: Shared, name: str, group: str | None = None) -> overview.LimitStatus:
    """End its hold, for every group or for one, and forget the pace that was found. The operator's values stay."""
    operating.reopen_limit(shared.app, name, group)
    return next(limit for limit in list_limits(shared) if limit.name == name)


@router.get("/workers")
def list_workers(shared: Shared) -> list[overview.WorkerStatus]:
    """The workers that hold their lease."""
    return overview.workers(shared.app.backend.db)


@router.get("/schedules")
def list_schedules(shared: Shared) -> list[ScheduleStatus]:
    """The schedules that workers have declared, with their next and last runs."""
    return shared.app.schedules()
