"""What a worker tells the database about itself."""

import math
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace

import structlog

from fanout_core.model.catalog import Catalog
from fanout_core.model.parsing import Rate
from fanout_core.model.settings import Settings
from fanout_core.runtime.policy import Policy
from fanout_core.store.operation.workers import Declaration, WorkerInfo

log = structlog.get_logger(__name__)


def worker_info(
    catalog: Catalog,
    settings: Settings,
    policies: Mapping[str, Policy],
    *,
    queues: list[str],
    processes: int,
    threads: int,
) -> WorkerInfo:
    if unknown := settings.limits.keys() - catalog.limits.keys():
        log.warning("setting_ignored", variable="FANOUT_LIMITS", undeclared=sorted(unknown))
    if unknown := settings.caps.keys() - {*queues, *catalog.queues, *(job.queue for job in catalog.jobs.values())}:
        log.warning("setting_ignored", variable="FANOUT_CAPS", undeclared=sorted(unknown))
    return WorkerInfo(
        host=socket.gethostname(),
        pid=os.getpid(),
        queues=queues,
        actors={name: policy.timeout if policy.timeout < math.inf else None for name, policy in policies.items()},
        processes=processes,
        threads=threads,
        lease=settings.lease,
        declarations=list(_declarations(catalog, settings, queues)),
        jobs=list(catalog.described_jobs().values()),
        unavailable={job: dict(reasons()) for job, reasons in catalog.unavailable.items()},
    )


def in_force(catalog: Catalog, settings: Settings, queues: list[str]) -> dict[tuple[str, str], Declaration]:
    """By kind and name, what would hold if a worker of this app were the only one: its settings over its code."""
    merged: dict[tuple[str, str], Declaration] = {}
    for each in _declarations(catalog, settings, queues):
        given = {field: value for field, value in vars(each).items() if value is not None}
        merged[each.kind, each.name] = replace(merged.get((each.kind, each.name), each), **given)
    return merged


def _declarations(catalog: Catalog, settings: Settings, queues: list[str]) -> Iterator[Declaration]:
    for name in queues:
        cap = catalog.cap(name)
        yield Declaration(
            "queue", name, False, cap.concurrency or math.inf, *pace(None), cap.per_group, cap.per_process
        )
        if name in settings.caps:
            yield Declaration("queue", name, True, settings.caps[name] or math.inf, None, None)
    for name, limit in catalog.limits.items():
        yield Declaration(
            "limit", name, False, limit.concurrency or math.inf, *pace(limit.rate), 1 if limit.per_group else None
        )
        if setting := settings.limits.get(name):
            given = setting.model_fields_set
            concurrency = (setting.concurrency or math.inf) if "concurrency" in given else None
            rate = pace(Rate.parse(setting.rate) if setting.rate else None) if "rate" in given else (None, None)
            yield Declaration("limit", name, True, concurrency, *rate)


def pace(rate: Rate | None) -> tuple[float, float]:
    """A rate as it is stored: an amount, and a period in seconds."""
    return (rate.amount, rate.period) if rate else (math.inf, 1)
